"""Patches the few places that cannot work when every device tensor reads as zeros.

Python runs this file as each process on a null GPU starts. A patch is applied right after its
module is first imported, so that a process imports nothing that it would not have.
"""

import atexit
import gc
import importlib.abc
import importlib.util
import os
import sys

# Sampled tokens are below this, so that they are in the vocabulary of the tests' tokenizer.
VOCABULARY_SIZE = 48


def sample_random_tokens(module):
    """Give each of vLLM's requests one random token at each step, in place of none."""
    import numpy as np

    get_output = module.AsyncOutput.get_output

    def get_random_output(self):
        self.num_sampled_tokens_np[:] = 1
        tokens = self.sampled_token_ids
        tokens[:] = np.random.randint(1, VOCABULARY_SIZE, tokens.shape)
        if self.logprobs_tensors is not None:
            self.logprobs_tensors.logprob_token_ids.numpy()[:, 0] = tokens[:, 0]
        return get_output(self)

    module.AsyncOutput.get_output = get_random_output


def drop_tokens_during_prefill(module):
    """Take that token back from a request whose prompt is not yet done, as vLLM's kernel would."""
    update_from_output = module.Scheduler.update_from_output

    def update_without_early_tokens(self, step, output):
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        for request_id, scheduled in step.num_scheduled_tokens.items():
            request = self.requests.get(request_id)
            if request and computed[request_id] + scheduled < request.num_prompt_tokens:
                output.sampled_token_ids[output.req_id_to_index[request_id]].clear()
        return update_from_output(self, step, output)

    module.Scheduler.update_from_output = update_without_early_tokens


def keep_books_on_the_cpu(module):
    """Keep OLMo-core's metrics and its cancel flag off the GPU, which would turn them to zeros."""
    module.Trainer.bookkeeping_device = property(lambda _: module.torch.device("cpu"))


def read_no_weights(module):
    """Give the policy its memory on the device, and nothing to fill it with."""
    module.load_hf_weights = lambda policy, device, *_, **__: policy.to_empty(device=device)


class PatchOnImport(importlib.abc.MetaPathFinder):
    def __init__(self, patches):
        self.patches = patches

    def find_spec(self, name, path, target=None):
        # The patch is set aside during the search, which would otherwise come back here.
        if not (patch := self.patches.pop(name, None)):
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.patches[name] = patch
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


PATCHES = {
    "vllm.v1.worker.gpu.async_utils": sample_random_tokens,
    "vllm.v1.core.sched.scheduler": drop_tokens_during_prefill,
    "olmo_core.train.trainer": keep_books_on_the_cpu,
}
if os.environ.get("NULL_GPU_WEIGHTLESS") == "1":
    PATCHES["open_rl.model.weights"] = read_no_weights

sys.meta_path.insert(0, PatchOnImport(PATCHES))
# Collecting garbage is a quarter of the time of importing torch, and most of the time of exiting.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
