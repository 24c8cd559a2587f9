// What restitch knows of one of Megatron's modules. It is all that resharding needs.
import type { Shape } from "../../tensor/box.ts";
import type { Cut } from "../../tensor/layouts/tensor-parallel.ts";

/** Which layer implementation a job uses: Transformer Engine fuses each norm into the linear layer after it. */
export type Spec = "te" | "local";

export type Sharding = Cut | "replicated";

/** A job's `args`. Any may be absent. */
export interface JobArgs {
  get(name: string): unknown;
  number(name: string): number | undefined;
  flag(name: string): boolean;
}

/** Shapes may be one rank's, so only their ratios count. */
export interface CutContext {
  readonly spec: Spec;
  readonly args: JobArgs;
  readonly shape: Shape;
  /** Of a parameter in a sibling or a child of its module, such as `linear_fc2.weight`. */
  shapeOf(name: string): Shape | undefined;
}

export interface ModuleParameter {
  /** How tensor parallelism cuts it. `undefined` where this job's cut is not known. */
  readonly cut: Sharding | ((context: CutContext) => Sharding | undefined);
  /** A name for each part of its cut, if `torch_dist` stores each under a key of its own. */
  readonly sections?: readonly string[];
  /** An arg that counts its heads or groups, which TP must divide. */
  readonly dividedBy?: string;
  /** Its name within the module in `torch_dist`, if that is another. */
  readonly storedAs?: string;
  /** No optimizer updates it. */
  readonly buffer?: boolean;
}

export interface Module {
  /** Within its layer, if it is in one. `{e}` stands for an expert's number. */
  readonly name: string;
  /** All that it may have, in the order it registers them. */
  readonly parameters: Readonly<Record<string, ModuleParameter>>;
  /** When it saves an `_extra_state`. With `te-installed`, the local spec too takes it from Transformer Engine. */
  readonly extraState?: "always" | "te" | "te-installed";
  /** For a module that may have no parameters: it is there wherever this one is. */
  readonly accompanies?: string;
  /** For a norm: the linear module that holds it under Transformer Engine, in layers that have that module. */
  readonly fusedInto?: string;
  /** In a layer that has this module, the local spec gives every norm its fused name in `torch_dist`. */
  readonly storesNormsFused?: boolean;
  /** Whether an FP8 job keeps its weight in FP8. */
  readonly quantizable?: boolean;
}

export const ROWS: Cut = { axis: 0, parts: [1] };
export const REPLICATED: ModuleParameter = { cut: "replicated" };
export const BUFFER: ModuleParameter = { cut: "replicated", buffer: true };

/** A linear module whose ranks each hold some of its outputs. */
export function columnParallel(name: string, each: ModuleParameter = { cut: ROWS }): Module {
  return { name, parameters: { weight: each, bias: each }, extraState: "always", quantizable: true };
}

/** A linear module whose ranks each hold some of its inputs. */
export function rowParallel(name: string): Module {
  return { ...columnParallel(name), parameters: { weight: { cut: { axis: 1, parts: [1] } }, bias: REPLICATED } };
}

export function norm(name: string, fusedInto?: string): Module {
  return { name, parameters: { weight: REPLICATED, bias: REPLICATED }, extraState: "te", fusedInto };
}
