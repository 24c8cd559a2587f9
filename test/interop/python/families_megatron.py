"""Real Megatron, building its model from a checkpoint's own args, and training on the batches that FSDP2 gets."""

import megatron_job
from megatron_job import Job, batch, from_all_ranks
from megatron_judge import loaded

# isort: split
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.training import get_args


def _as_megatron_builds_it(config, spec, *inputs, **keywords):
    """Follows Megatron's own GPT builder, which is not in its package, in rope scaling and in layers with experts."""
    args = get_args()
    args.load = None  # It has given the args. `loaded` reads the rest, once there is Adam state to load into.
    if args.num_experts:
        spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=args.normalization)
    keywords |= {"rope_scaling": args.use_rope_scaling, "rope_scaling_factor": args.rope_scaling_factor}
    keywords["seq_len_interpolation_factor"] = args.rotary_seq_len_interpolation_factor
    return GPTModel(config, spec, *inputs, **keywords)


megatron_job.GPTModel = _as_megatron_builds_it
# The fusion is Megatron's default, and decides which GELU it computes.
megatron_job.BASE_FLAGS = megatron_job.BASE_FLAGS.replace("--no-bias-gelu-fusion", "")


def logits(checkpoint, flags, rows=None):
    """A fixed batch of tokens, or its first rows, and its logits over the padded vocabulary."""
    job = loaded(checkpoint, flags, {}, weights_only=True)
    for chunk in job.model:
        chunk.eval()
    return {"tokens": batch(-1, job.args.vocab_size)[:rows, :-1].tolist(), "logits": job.logits()[:rows].tolist()}


def batches(count, vocabulary):
    return [batch(step, vocabulary).tolist() for step in range(count)]


def _train(job, steps):
    """The loss before each step, on that step's batch."""
    found = []
    for _ in range(steps):
        with torch.no_grad():
            found.append(torch.cat([it for *_, it in from_all_ranks(job._run(job.iteration, True))]).mean().item())
        job.step()
    return found


def begin(folder, flags, steps):
    """Trains, saves, and returns the losses with which the run goes on."""
    job = Job(flags)
    job.randomize(0)
    _train(job, steps)
    job.save(folder)
    return _train(job, steps)


def resume(checkpoint, flags, steps, zero_moments=False):
    job = loaded(checkpoint, flags, {}, weights_only=False)
    if zero_moments:
        job.zero_moments()
    return _train(job, steps)
