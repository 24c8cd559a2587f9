"""Real Megatron-Bridge as the judge of a checkpoint. Call these through `pythonModule`, with the `bridge` overlay.

Bridge builds the model from the Hugging Face folder `base`. Configs, optimizer, saving and loading are its own too.
`layout` maps tp, pp and ep to degrees, and `frozen` to parts of the model.
Every job starts from random weights.
"""

import bridge_stand_ins  # noqa: F401  (must come first)
from megatron_job import from_all_ranks

# isort: split
import os

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training import checkpointing, config, initialize, setup
from megatron.bridge.training.state import GlobalState
from megatron.core import mpu
from megatron.core.pipeline_parallel import get_forward_backward_func

from vision_hf import batch

BATCH = 2
# A smaller epsilon would make whole steps of rounding errors, which differ between layouts.
ADAM = {"lr": 0.01, "min_lr": 0.001, "adam_eps": 1e-4, "clip_grad": 0}

initialize.compile_helpers = lambda: None  # for datasets


def _provider(bridge, layout, load_weights):
    provider = bridge.to_megatron_provider(load_weights=load_weights)
    provider.tensor_model_parallel_size = layout.get("tp", 1)
    provider.pipeline_model_parallel_size = layout.get("pp", 1)
    provider.expert_model_parallel_size = layout.get("ep", 1)
    provider.pipeline_dtype, provider.use_cpu_initialization = provider.params_dtype, True
    provider.seq_length = batch(0)["input_ids"].shape[1]
    for part in ("language_model", "vision_model", "vision_projection"):
        setattr(provider, f"freeze_{part}", part in layout.get("frozen", ()))
    # Without it, the ranks' copies of a delta net's norm drift apart. With it, deepstack mergers get other gradients.
    provider.sequence_parallel = provider.tensor_model_parallel_size > 1 and bool(provider.linear_attention_freq)
    provider.moe_token_dispatcher_type, provider.moe_grouped_gemm, provider.moe_aux_loss_coeff = "allgather", False, 0
    provider.deallocate_pipeline_outputs = False
    for name in vars(provider):
        if name.endswith("_fusion") or name == "persist_layer_norm":
            setattr(provider, name, False)
    return provider


class Job:
    def __init__(self, base, layout, load_weights=False, **checkpoint):
        os.environ["LOCAL_RANK"] = "0"  # the one pretended device
        self.bridge, self.state = AutoBridge.from_hf_pretrained(base), GlobalState()
        provider = _provider(self.bridge, layout, load_weights)
        cfg = config.ConfigContainer(
            model=provider,
            train=config.TrainingConfig(train_iters=10, micro_batch_size=1, global_batch_size=BATCH),
            optimizer=config.OptimizerConfig(**ADAM, use_distributed_optimizer=True),
            scheduler=config.SchedulerConfig(start_weight_decay=0.1, end_weight_decay=0.1),
            dataset=None,
            logger=config.LoggerConfig(),
            tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=provider.vocab_size),
            checkpoint=config.CheckpointConfig(save_interval=10, save_tokenizer_assets=False, **checkpoint),
        )
        config.runtime_config_update(cfg)
        self.state.cfg = cfg
        groups = initialize.initialize_megatron(cfg, allow_no_cuda=True)
        provider.deterministic_mode = True  # Megatron's own torch code for the delta rule
        self.model = setup._build_distributed_model(cfg, groups)
        self.optimizer, self.scheduler = setup.setup_optimizer(cfg.optimizer, cfg.scheduler, self.model)
        setup._update_model_config_funcs(self.model, provider, cfg.ddp, self.optimizer, pg_collection=groups)

    def run(self, step, forward_only, labels=True):
        """Gives the row, the TP rank, and the losses or logits, of each of this rank's samples."""
        rows = range(mpu.get_data_parallel_rank(), BATCH, mpu.get_data_parallel_world_size())

        def forward(rows, model):
            where = next(rows), mpu.get_tensor_model_parallel_rank()
            inputs = batch(BATCH * step + where[0])
            if not hasattr(self.state.cfg.model, "vision_config"):
                tokens = inputs["input_ids"]
                inputs = {
                    "input_ids": tokens,
                    "position_ids": torch.arange(tokens.numel())[None],
                    "attention_mask": None,
                }
            output = model(**inputs, labels=inputs["input_ids"].roll(-1) if labels else None)
            return output, lambda output: (output.float().mean(), {"result": (*where, output.detach().clone())})

        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(rows),
            model=self.model,
            num_microbatches=len(rows),
            seq_length=self.state.cfg.model.seq_length,
            micro_batch_size=1,
            forward_only=forward_only,
        )
        return [result["result"] for result in results]

    def step(self):
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.run(self.state.train_state.step, forward_only=False)
        assert self.optimizer.step()[0], "the optimizer skipped the step"
        self.scheduler.step(increment=BATCH)
        self.state.train_state.step += 1
        self.state.train_state.consumed_train_samples += BATCH

    def next_losses(self, steps):
        losses = []
        for _ in range(steps):
            self.step()
            with torch.no_grad():
                losses.append(torch.cat([it for *_, it in from_all_ranks(self.run(0, True))]).double().mean().item())
        return losses

    @torch.no_grad()
    def logits(self):
        parts = sorted(from_all_ranks(self.run(0, True, labels=False)), key=lambda part: part[:2])
        return torch.cat([part for row, _, part in parts if row == 0], -1)[0].tolist()

    def load(self):
        checkpointing.load_checkpoint(self.state, self.model, self.optimizer, self.scheduler)

    def adam_states(self):
        leaves = (leaf for leaf in self.optimizer.chained_optimizers if not leaf.is_stub_optimizer)
        return [state for leaf in leaves for state in leaf.optimizer.state.values()]


def import_weights(base, layout, folder):
    """Saves `base` as Bridge's own mappings import it."""
    job = Job(base, layout, load_weights=True, save=folder, save_optim=False)
    checkpointing.save_checkpoint(job.state, job.model, None, None, 0)


def begin(base, layout, folder, steps):
    """Imports `base` with Bridge's mappings, trains for a step, and saves. Gives the logits, and the next losses."""
    job = Job(base, layout, load_weights=True, save=folder)
    job.step()
    checkpointing.save_checkpoint(job.state, job.model, job.optimizer, job.scheduler, 0)
    return {"logits": job.logits(), "losses": job.next_losses(steps)}


def logits(base, layout, checkpoint):
    job = Job(base, layout, pretrained_checkpoint=checkpoint)
    job.load()
    return job.logits()


def resume(base, layout, checkpoint, steps, zero_moments=False):
    job = Job(base, layout, load=checkpoint)
    job.step()  # without Transformer Engine or Apex, Megatron cannot load into empty Adam state
    job.scheduler.num_steps = 0
    job.load()
    for state in job.adam_states():
        state["step"] = state["step"].clone()  # Megatron hands all parameters one tensor
        for moment in ("exp_avg", "exp_avg_sq") if zero_moments else ():
            state[moment].zero_()
    return job.next_losses(steps)
