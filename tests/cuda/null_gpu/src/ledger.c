// Counts GPU memory in a file that all the processes of a run map, so that they compete for it.
// ledger.py reads the same file, and must agree with the two structs below.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "null_gpu.h"

#define MAX_ACCOUNTS 256

struct account {
  int64_t pid;
  int64_t has_ended;
  int64_t bytes[MAX_GPUS];
  int64_t peak_bytes[MAX_GPUS];
  char command[256];
};

struct ledger {
  int64_t peak_bytes[MAX_GPUS];
  int64_t account_count;
  struct account accounts[MAX_ACCOUNTS];
};

static struct ledger *ledger;
static struct account *own_account;
static int ledger_file;
static pthread_mutex_t thread_lock = PTHREAD_MUTEX_INITIALIZER;

static void fail(const char *reason) {
  fprintf(stderr, "null GPU: %s\n", reason);
  abort();
}

static void open_ledger(void) {
  const char *path = getenv("NULL_GPU_LEDGER");
  ledger_file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
  if (ledger_file < 0 || ftruncate(ledger_file, sizeof *ledger))
    fail("NULL_GPU_LEDGER does not name a writable file");
  ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, ledger_file, 0);
  if (ledger == MAP_FAILED) fail("the ledger cannot be mapped");
}

// The kernel releases a file lock when its holder is killed, which tests do to actors.
static void lock_ledger(void) {
  pthread_mutex_lock(&thread_lock);
  if (!ledger) open_ledger();
  while (lockf(ledger_file, F_LOCK, 0)) continue;
}

static void unlock_ledger(void) {
  if (lockf(ledger_file, F_ULOCK, 0)) fail("the ledger cannot be unlocked");
  pthread_mutex_unlock(&thread_lock);
}

// Read the start of a file in a process's folder under /proc, and return the number of bytes read.
static size_t read_proc(int64_t pid, const char *name, char *text, size_t capacity) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%ld/%s", pid, name);
  FILE *file = fopen(path, "re");
  size_t length = file ? fread(text, 1, capacity - 1, file) : 0;
  if (file) fclose(file);
  text[length] = '\0';
  return length;
}

// A zombie has given back its memory, although its parent has not yet waited for it.
static bool is_running(int64_t pid) {
  char status[128];
  read_proc(pid, "stat", status, sizeof status);
  const char *end_of_name = strrchr(status, ')');
  return end_of_name && end_of_name[2] != 'Z';
}

static struct account *account_of_this_process(void) {
  if (own_account && own_account->pid == getpid()) return own_account;
  if (ledger->account_count == MAX_ACCOUNTS) fail("too many processes have used this ledger");
  own_account = &ledger->accounts[ledger->account_count++];
  own_account->pid = getpid();
  read_proc(getpid(), "cmdline", own_account->command, sizeof own_account->command);
  return own_account;
}

static int64_t used_bytes(int gpu) {
  int64_t total = 0;
  for (int index = 0; index < ledger->account_count; index++) {
    struct account *account = &ledger->accounts[index];
    if (account->has_ended || !account->bytes[gpu]) continue;
    if (is_running(account->pid))
      total += account->bytes[gpu];
    else
      account->has_ended = true;
  }
  return total;
}

static void raise_peak(int64_t *peak, int64_t bytes) {
  if (bytes > *peak) *peak = bytes;
}

bool ledger_charge(int gpu, int64_t bytes) {
  lock_ledger();
  struct account *account = account_of_this_process();
  if (!account->bytes[gpu]) bytes += machine.context_bytes;
  int64_t total = used_bytes(gpu) + bytes;
  bool fits = total <= machine.memory_bytes;
  if (fits) {
    account->bytes[gpu] += bytes;
    raise_peak(&account->peak_bytes[gpu], account->bytes[gpu]);
    raise_peak(&ledger->peak_bytes[gpu], total);
  }
  unlock_ledger();
  return fits;
}

void ledger_refund(int gpu, int64_t bytes) {
  lock_ledger();
  // A forked child inherits its parent's tensors, but was never charged for them.
  if (own_account && own_account->pid == getpid()) own_account->bytes[gpu] -= bytes;
  unlock_ledger();
}

int64_t ledger_free_bytes(int gpu) {
  lock_ledger();
  int64_t free_bytes = machine.memory_bytes - used_bytes(gpu);
  unlock_ledger();
  return free_bytes;
}
