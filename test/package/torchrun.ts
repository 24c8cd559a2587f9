// examples/fsdp2.py under torchrun, and the ways to kill it.
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import net from "node:net";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

export interface Kill {
  /** With a `rank`, torchrun ends the others. The `job` is torchrun and its ranks, and a `machine` has the sidecars too. */
  readonly victim: "rank" | "job" | "machine";
  /** How many steps this life reports first. */
  readonly steps: number;
  readonly delayMs: number;
}

/** The losses that one life of the job reports, by step. `args` follow torchrun's own address. */
export async function lifeOf(torchrun: string, args: string[], options: object, kill?: Kill) {
  const address = ["--master-addr=127.0.0.1", `--master-port=${await freePort()}`];
  const child = spawn(torchrun, [...address, ...args], options);
  const closed = once(child, "close");
  let log = "";
  child.stderr.setEncoding("utf8").on("data", (text) => {
    log += text;
  });
  const losses = new Map<number, number>();
  let victims: number[] = [];
  for await (const line of createInterface({ input: child.stdout })) {
    const [, step, loss] = /^step (\d+) loss (\S+)$/.exec(line) ?? [];
    if (!step) continue;
    losses.set(Number(step), Number(loss));
    if (kill && losses.size === 1) victims = victimsOf(child.pid, kill);
    if (losses.size !== kill?.steps) continue;
    await sleep(kill.delayMs);
    // One call for all, since a rank may exit by itself once another has died.
    spawnSync("sh", ["-c", `kill -s KILL -- ${victims.join(" ")}`]);
  }
  const [status] = await closed;
  if (kill ? status === 0 || losses.size < kill.steps : status !== 0)
    throw new Error(`torchrun exited with ${status} after ${losses.size} steps:\n${log}`);
  return losses;
}

/** torchrun dies first, and so ends nothing itself. A rank leads a process group, which torchrun too would kill. */
function victimsOf(torchrun: number, { victim }: Kill): number[] {
  const ranks = childrenOf(torchrun);
  const groups = ranks.map((pid) => -pid);
  if (victim === "rank") return groups.slice(-1);
  return [torchrun, ...(victim === "machine" ? ranks.flatMap(childrenOf) : []), ...groups];
}

function childrenOf(parent: number): number[] {
  const parentOf = (pid: number): number => {
    try {
      return Number(fs.readFileSync(`/proc/${pid}/stat`, "utf8").split(") ").at(-1).split(" ")[1]);
    } catch {
      return 0;
    }
  };
  return fs
    .readdirSync("/proc")
    .map(Number)
    .filter((pid) => pid > 0 && parentOf(pid) === parent);
}

async function freePort(): Promise<number> {
  const server = net.createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as net.AddressInfo;
  await once(server.close(), "close");
  return port;
}
