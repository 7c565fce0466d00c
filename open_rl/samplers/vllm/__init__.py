"""A sampler made of stock vLLM servers, each of which is called an actor.

`server` starts a server, `actor` is the HTTP client for one, and `actor_pool` joins the actors into
one `Sampler`. `attention` and `shared_prefix` run inside vLLM's own workers, where they read a
group's prompt once for all of its replies.
"""
