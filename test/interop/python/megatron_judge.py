"""Real Megatron as the judge of a checkpoint. Call these through `pythonModule`, on TP x PP x DP ranks.

`flags` are Megatron's, as in a fixture's megatron.json. Megatron forgives missing keys, so every job starts from
random weights, and what counts is what it holds afterwards.
"""

from megatron_job import Job, batch, describe, layout_flags


def next_losses(job, steps):
    losses = []
    for _ in range(steps):
        job.step()
        losses.append(job.loss())
    return losses


def train(flags, layout, seed, steps=2, further=3, save=None):
    """Trains from random weights, saves if asked to, and goes on. Gives the state saved and the losses after it."""
    job = Job(f"{flags} {layout_flags(layout)}")
    job.randomize(seed)
    next_losses(job, steps)
    if save:
        job.save(save)
    tensors = {name: describe(tensor) for name, tensor in job.logical_state().items()}
    return {"tensors": tensors, "losses": next_losses(job, further)}


def loaded(checkpoint, flags, layout, weights_only):
    job = Job(f"{flags} {layout_flags(layout)} {'--no-load-optim --no-load-rng' if weights_only else ''}")
    job.randomize("not loaded")
    if not weights_only:
        job.step(count=False)  # without Transformer Engine or Apex, Megatron cannot load into empty Adam state
    job.load(checkpoint)
    return job


def resume(checkpoint, flags, layout, steps=3, weights_only=False, zero_moments=False):
    """Loads a run folder. Gives every whole tensor's hash, the position in training, and the next losses."""
    job = loaded(checkpoint, flags, layout, weights_only)
    tensors = {name: describe(tensor) for name, tensor in job.logical_state(not weights_only).items()}
    position = {"iteration": job.iteration, "samples": job.args.consumed_train_samples}
    if zero_moments:
        job.zero_moments()
    return {"tensors": tensors, **position, "losses": next_losses(job, steps)}


def logits(checkpoint, flags, layout):
    """Loads weights. Gives a fixed batch of tokens, and its logits over the padded vocabulary."""
    job = loaded(checkpoint, flags, layout, weights_only=True)
    return {"tokens": batch(-1, job.args.vocab_size)[:, :-1].tolist(), "logits": job.logits().tolist()}
