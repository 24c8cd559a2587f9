// The commands that check checkpoints and look after a run folder.
import type { Command } from "commander";
import { iterationOption, lazily, parseCount, parseNumber, withResources } from "./arguments.ts";

const CHECKPOINT = "a file, a checkpoint folder or a run folder";

export function defineCareCommands(program: Command): Command[] {
  return [
    program
      .command("verify")
      .summary("look for damage; exit 1 if there is any")
      .argument("<path>", CHECKPOINT)
      .addOption(iterationOption())
      .option("--values", "look for NaN and infinity (the default)")
      .option("--no-values", "do not look for them")
      .action(lazily(() => import("./commands/verify.ts"))),
    program
      .command("diff")
      .summary("compare two checkpoints by value; exit 1 if they differ")
      .argument("<a>", CHECKPOINT)
      .argument("<b>", "another, in any format")
      .argument("[patterns...]", "compare only the names that match; * also matches dots")
      .addOption(iterationOption())
      .option("--atol <x>", "values are equal when |a - b| <= atol + rtol * |b|", parseNumber)
      .option("--rtol <x>", "with either tolerance, floating dtypes may differ", parseNumber)
      .option("--weights-only", "compare the weights alone, as convert --to hf would write them")
      .option("--no-check", "do not check stored checksums")
      .action(lazily(() => import("./commands/diff.ts"))),
    program
      .command("steps")
      .summary("list a run's steps, and find where it went wrong")
      .argument("<run>", "a run folder")
      .argument("[patterns...]", "give the statistics of the weights that match, one by one")
      .option("--stats", "read the weights of every step, and name the steps and tensors that stand out")
      .option("--html <file>", "also draw the statistics as a page, with a heat map of layers by steps")
      .option("--no-check", "do not check stored checksums")
      .action(async (run, patterns, flags) =>
        (await import("./commands/steps.ts")).run(run, patterns.length > 0 ? { ...flags, stats: patterns } : flags),
      ),
    program
      .command("latest")
      .summary("print the path of a run's newest complete step")
      .argument("<run>", "a run folder")
      .option("--verify", "read steps in full, and take only one that passes verify")
      .option("--values", "as --verify, and pass over steps with NaN or infinity")
      .action(lazily(() => import("./commands/latest.ts"))),
    program
      .command("prune")
      .summary("remove a run's old steps")
      .argument("<run>", "a run folder")
      .requiredOption("--keep <n>", "keep this many complete steps, counting back from the tracker's", parseCount)
      .option("--keep-every <n>", "also keep each step whose iteration is a multiple of this", parseCount)
      .option("--dry-run", "say what would be removed, and remove nothing")
      .option("--no-check", "do not first verify a kept step")
      .action(lazily(() => import("./commands/prune.ts"))),
    program
      .command("repair")
      .summary("rebuild a lost DCP index from a sibling step, into a new folder")
      .argument("<source>", "the folder whose .metadata is lost")
      .argument("<destination>", "the folder to write")
      .requiredOption("--index-from <sibling>", "another step of the same run")
      .option("--overwrite", "replace the destination, once the new one is complete")
      .option("--no-sync", "do not wait until the output is on disk")
      .action(lazily(() => import("./commands/repair.ts"))),
  ].map(withResources);
}
