// Adam as ZeRO runs it: each rank keeps the moments of one flat range of every parameter, and updates only that range.
import { meshBox, type ProcessGroup, type Stateful, shard } from "../src/index.ts";
import { forEachParameter, type Gradients, lengthOf, NAMES, SHAPES, type Weights } from "./network.ts";

/** What torch.optim.Adam can do and this one does not. A strict `dcp.load` wants them all listed. */
const TURNED_OFF = {
  weight_decay: 0,
  decoupled_weight_decay: false,
  amsgrad: false,
  maximize: false,
  capturable: false,
  differentiable: false,
  foreach: null,
  fused: null,
};

export class ShardedAdam implements Stateful {
  #options = { lr: 0.01, betas: [0.9, 0.999], eps: 1e-8 };
  #step = 0;
  readonly #group: ProcessGroup;
  readonly #own;

  constructor(group: ProcessGroup) {
    this.#group = group;
    this.#own = forEachParameter((name) => {
      const { offset, size } = meshBox([lengthOf(name)], {
        mesh: [group.size],
        placements: [{ shard: 0 }],
        rank: group.rank,
      });
      const range = [offset[0], offset[0] + size[0]] as const;
      return { range, mean: new Float32Array(size[0]), square: new Float32Array(size[0]) };
    });
  }

  /** Under the names that torch.optim.Adam uses, so that Python can resume from it too. */
  stateDict() {
    const state = forEachParameter((name) => {
      const { range, mean, square } = this.#own[name];
      const layout = { shape: SHAPES[name], range };
      return { step: this.#step, exp_avg: shard(mean, layout), exp_avg_sq: shard(square, layout) };
    });
    return { state, param_groups: [{ ...this.#options, ...TURNED_OFF, params: NAMES }] };
  }

  /** The moments were filled in place, so only the plain values are left to take. */
  loadStateDict({ state, param_groups: [{ lr, betas, eps }] }: ReturnType<ShardedAdam["stateDict"]>): void {
    this.#step = state[NAMES[0]].step;
    this.#options = { lr, betas, eps };
  }

  async step(weights: Weights, gradients: Gradients): Promise<void> {
    const { lr, betas, eps } = this.#options;
    const step = ++this.#step;
    const updated = forEachParameter((name) => {
      const { range, mean, square } = this.#own[name];
      const values = weights[name].slice(...range).map((weight, index) => {
        const gradient = gradients[name][range[0] + index];
        mean[index] = betas[0] * mean[index] + (1 - betas[0]) * gradient;
        square[index] = betas[1] * square[index] + (1 - betas[1]) * gradient ** 2;
        const spread = Math.sqrt(square[index] / (1 - betas[1] ** step));
        return weight - (lr * mean[index]) / (1 - betas[0] ** step) / (spread + eps);
      });
      return { start: range[0], values };
    });
    for (const ranges of await this.#group.allGather(updated)) {
      for (const name of NAMES) weights[name].set(ranges[name].values, ranges[name].start);
    }
  }
}
