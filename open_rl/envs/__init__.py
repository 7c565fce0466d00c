"""What a policy plays with: environments, tools, and the processes that run them."""
