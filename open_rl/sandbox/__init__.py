"""Takes untrusted Python source, runs it under bubblewrap, and gives its output and exit status.

`programs` runs a program in a sandbox, which `bubblewrap` starts and `first_process` serves from
inside. `packages` chooses the installed packages that a program sees, and `syscalls` builds the
seccomp filter. No code is ever run without a sandbox.
"""
