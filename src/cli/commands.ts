// The command line. Each command's code loads only when it runs, which keeps start-up short.
import type { Command } from "commander";
import { TARGETS } from "../formats/registry.ts";
import { ALLOW_KINDS } from "../state/allow.ts";
import {
  collect,
  iterationOption,
  lazily,
  parseCount,
  parseDType,
  parseNumber,
  parseSize,
  withResources,
} from "./arguments.ts";

/** Every flag is the option of `convert()` that has the same name. */
function withConvertOptions(command: Command): Command {
  const extensions = Object.values(TARGETS).flatMap((target) => target.extensions ?? []);
  command.option("--to <format>", `${Object.keys(TARGETS).join(", ")}; implied by ${extensions.join(", ")}`);
  if (command.name() !== "watch") command.addOption(iterationOption());
  command
    .option("--source-ranks <n>", "how many ranks saved the source, where its files do not say", parseCount)
    .optionsGroup("Choosing and changing:")
    .option("--include <pattern>", "take only the names that match; may be repeated", collect)
    .option("--exclude <pattern>", "leave out the names that match; may be repeated", collect)
    .option("--weights-only", "leave out optimizer and other state")
    .option("--strip-prefix <prefix>", "remove this from the names that begin with it")
    .option("--rules <file>", "rename, split, join and transpose tensors as this YAML or JSON file says")
    .option("--reverse", "run the rules backwards")
    .option("--dtype <dtype>", "round floating weights to bfloat16, float16, float32 or float64", parseDType)
    .option("--merge-lora [adapter]", "fold in this LoRA adapter, or the one inside the source")
    .option("--dequantize", "multiply float8 or MXFP4 weights by their scales")
    .option("--fill-from <base>", "take the weights that the source lacks, such as frozen ones, from this model")
    .option("--allow <kind>", `accept a lossy output; may be repeated: ${ALLOW_KINDS.join(", ")}`, collect)
    .optionsGroup("For one format:")
    .option("--config <path>", "a config.json, or its folder; a tokenizer there is taken if the source has none")
    .option("--tokenizer <folder>", "take this tokenizer in place of the source's")
    .option("--names <naming>", "dcp, torch, safetensors, deepspeed: hf, transformers, megatron, torchtitan[-0.3|-0.4]")
    .option("--quantize <scheme>", "hf: fp8 stores linear layers as float8, with a scale for each block")
    .option("--max-shard-size <size>", "hf: the largest file (default: 5GB)", parseSize)
    .option("--ranks <n>", "dcp, paddle: cut tensors by rows for this many ranks (default: as the source)", parseCount)
    .option("--release", "dcp: a run folder with the weights alone, to start training from")
    .optionsGroup("For megatron and megatron-torch (default: as the source):")
    .option("--tp <n>", "the tensor-parallel degree", parseCount)
    .option("--pp <n>", "the pipeline-parallel degree", parseCount)
    .option("--vpp <n>", "virtual stages on each pipeline rank", parseCount)
    .option("--pipeline-layout <layout>", "uneven stages, as Megatron writes them: 'Et|ttL'")
    .option("--ep <n>", "the expert-parallel degree", parseCount)
    .option("--dp <n>", "the data-parallel degree", parseCount)
    .option("--spec <spec>", "te or local: whose names for the norms to write")
    .optionsGroup("Running:")
    .option("--dry-run", "say what would be written, and write nothing")
    .option("--overwrite", "replace the destination, once the new one is complete")
    .option("--resume", "keep the files that a killed run of this conversion finished")
    .option("--restart", "with --resume or --distributed: discard the unfinished work of a different conversion")
    .option("--distributed", "write only this rank's share, under mpirun, srun, torchrun or Kubernetes")
    .option("--world-size <n>", "the number of ranks, where the launcher does not say", parseCount);
  return withResources(command)
    .option("--no-sync", "do not wait until the output is on disk")
    .option("--no-check", "do not check stored checksums");
}

export function defineCommands(program: Command): Command[] {
  const viewers = [
    program
      .command("inspect")
      .summary("summarise a checkpoint and list what it holds")
      .argument("<path>", "a file, a checkpoint folder or a run folder")
      .argument("[patterns...]", "list only the names that match; * also matches dots")
      .addOption(iterationOption())
      .option("--hash", "give the SHA-256 of each tensor")
      .option("--shards", "show how each tensor is cut over files")
      .option("--html <file>", "also write a page with a size map, a table and each tensor's cut")
      .option("--raw", "show keys as they are stored")
      .option("--no-check", "do not check stored checksums")
      .action(lazily(() => import("./commands/inspect.ts"))),
    program
      .command("show")
      .summary("print values")
      .argument("<path>", "a file, a checkpoint folder or a run folder")
      .argument("<names...>", "a tensor, an object, a group or a pattern, or a slice such as 'lm_head.weight[0:4,:8]'")
      .addOption(iterationOption())
      .option("--stats", "give the range, mean and spread in place of the values")
      .option("--raw", "use keys as they are stored")
      .option("--no-check", "do not check stored checksums")
      .action(lazily(() => import("./commands/show.ts"))),
  ];
  const converters = [
    program
      .command("convert")
      .summary("write a checkpoint in another format or layout")
      .usage("[options] <source...> <destination>")
      .argument("<source>", "a file, a checkpoint folder or a run folder; or several nodes' folders of one checkpoint")
      // Only the last argument can repeat, so further sources arrive with the destination.
      .argument("<destination...>", "the file or folder to write")
      .action(async (source, rest, flags) =>
        (await import("./commands/convert.ts")).run([source, ...rest.slice(0, -1)], rest.at(-1), flags),
      ),
    program
      .command("import")
      .summary("fetch a model, convert it once (by default to megatron), and print the result's path")
      .argument("<source>", "hf://org/name[@revision], another URL or a path")
      .option("--output <path>", "where to write (default: a place in the cache)")
      .option("--family <name>", "with the source hf://, take this family's default model, such as qwen3")
      .option("--no-tokenizer", "leave the tokenizer behind")
      .action(lazily(() => import("./commands/import.ts"))),
    program
      .command("average")
      .summary("average the weights of several checkpoints, or of a run's last steps")
      .usage("[options] <source...> <destination>")
      .argument("<source>", "checkpoints of one model, oldest first, in any formats; or with --last a run folder")
      .argument("<destination...>", "the file or folder to write")
      .option("--last <n>", "take this many complete steps, counting back from the tracker's", parseCount)
      .option("--weights <a,b,...>", "how much each source counts; scaled to a sum of 1", (text) =>
        text.split(",").map(parseNumber),
      )
      .option("--ema <decay>", "a moving average, in which each source adds 1 - decay", parseNumber)
      .action(async (source, rest, flags) =>
        (await import("./commands/average.ts")).run([source, ...rest.slice(0, -1)], rest.at(-1), flags),
      ),
    program
      .command("watch")
      .summary("convert each step of a run as it becomes complete")
      .argument("<run>", "a run folder")
      .argument("<destination>", "the folder in which each export takes its step's name")
      .option("--every <n>", "take only the steps whose iteration is a multiple of this", parseCount)
      .option("--once", "convert the steps that are there, and exit")
      .option("--interval <seconds>", "the time between looks at the run (default: 1)", parseNumber)
      .action(lazily(() => import("./commands/watch.ts"))),
  ];
  return [...viewers, ...converters.map(withConvertOptions)];
}
