import fs from "node:fs";
import path from "node:path";
import { ListMultipartUploadsCommand } from "@aws-sdk/client-s3";
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from "vitest";
import { Checkpointer, convert, open, runRanks, shard } from "../../src/index.ts";
import { convertPlaces } from "../../src/operations/convert.ts";
import { locate } from "../../src/storage/locate.ts";
import { Place } from "../../src/storage/place.ts";
import { connect } from "../../src/storage/s3/client.ts";
import { s3Storage } from "../../src/storage/s3/storage.ts";
import { readConformance, writeConformance } from "../storage/conformance.ts";
import { along, counting, refusal, saveDcp } from "../support/checkpoints.ts";
import { start } from "../support/cli.ts";
import { describeTensors, fixture } from "../support/fixtures.ts";
import { seeded } from "../support/random.ts";
import { scratch } from "../support/scratch.ts";
import { BUCKET, clientFor, environmentFor, startProxy, startS3 } from "./server.ts";

let server;
let count = 0;
const fresh = () => `s3://${BUCKET}/test-${count++}`;
const llama = fixture("dcp/fsdp2-llama-adamw");
const TO_HF = ["--to", "hf", "--max-shard-size", "3KB", "--config", llama.folder];
const SOURCE = `s3://${BUCKET}/llama`;
let expected;

async function upload(folder, url) {
  const [from, to] = [await locate(folder), await locate(url)];
  for (const name of (await from.list()).keys()) {
    await to.child(name).write(fs.readFileSync(path.join(folder, name)), { sync: true });
  }
}

async function openUploads(url) {
  const { Uploads = [] } = await clientFor(server.endpoint).send(new ListMultipartUploadsCommand({ Bucket: BUCKET }));
  return Uploads.filter(({ Key }) => `s3://${BUCKET}/${Key}`.startsWith(`${url}/`));
}

/** Runs the CLI through a proxy. */
async function through(options, args, env = {}) {
  const proxy = await startProxy(server.endpoint, options);
  onTestFinished(proxy.stop);
  return start(args, { ...environmentFor(proxy.endpoint), ...env });
}

const visible = async (url) =>
  [...(await (await locate(url)).list()).keys()].filter((name) => !name.includes(".restitch-"));

beforeAll(async () => {
  server = await startS3();
  await upload(llama.source, SOURCE);
  const local = path.join(server.folder, "hf");
  await convert(llama.source, local, { to: "hf", config: llama.folder });
  expected = await describeTensors(local);
});
afterAll(() => server?.stop());

describe("the storage, listing two keys to a page", () => {
  const place = async () => new Place(s3Storage(await connect(), 2), fresh());
  readConformance(place);
  writeConformance(place);
});

it("finds a folder whose first entry is an empty folder", async () => {
  const folder = await locate(fresh());
  for (const name of ["a/gone", "b"]) await folder.child(name).write("data", { sync: true });
  await folder.child("a/gone").remove();
  expect(await folder.stat()).toMatchObject({ kind: "folder" });
});

describe("convert", () => {
  it("goes from S3 to a Hugging Face folder in S3", async () => {
    const output = fresh();
    const { files } = await convert(SOURCE, output, { to: "hf", config: llama.folder, maxShardSize: 3000 });
    expect(await describeTensors(output)).toEqual(expected);
    expect(await visible(output)).toEqual(files.map(({ name }) => name).sort());
    expect(await openUploads(output)).toEqual([]);
  });

  it("does so by three ranks, one after another, and shows nothing until the last", async () => {
    const output = fresh();
    for (const rank of [2, 0, 1]) {
      expect(await visible(output)).toEqual([]);
      const env = { ...environmentFor(server.endpoint), RANK: rank, WORLD_SIZE: 3 };
      expect(await start(["convert", SOURCE, output, ...TO_HF, "--distributed"], env).ended).toMatchObject({
        status: 0,
      });
    }
    expect(await describeTensors(output)).toEqual(expected);
  });

  it("survives delay, 503s and cut connections, with files of several parts", async () => {
    const local = path.join(scratch(), "source");
    await saveDcp(local, { a: counting([3000, 2000]), b: counting([7, 5]) }, along(1, 3));
    const [source, output] = [fresh(), fresh()];
    await upload(local, source);
    const random = seeded(1);
    const faults = { busy: 0, cut: 0 };
    const fault = () => {
      const chosen = ["busy", "cut"][random.int(0, 9)];
      if (chosen) faults[chosen]++;
      return chosen;
    };
    const { ended } = await through({ delay: 10, fault }, ["convert", source, output, "--to", "hf"]);
    expect(await ended).toMatchObject({ status: 0 });
    expect(Math.min(faults.busy, faults.cut)).toBeGreaterThan(2);
    expect(await describeTensors(output)).toEqual(await describeTensors(local));
  });

  it("aborts its uploads when it fails, and leaves the old checkpoint", async () => {
    const output = fresh();
    await convert(SOURCE, output, { to: "hf", config: llama.folder, dtype: "bfloat16" });
    const old = await describeTensors(output);
    const fault = ({ url }) => (/00003-of.*partNumber/.test(url) ? "denied" : undefined);
    const { ended } = await through({ fault }, ["convert", SOURCE, output, ...TO_HF, "--overwrite"]);
    expect(await ended).toMatchObject({ status: 2, stderr: expect.stringMatching(/00003-of.*access is denied/) });
    expect(await describeTensors(output)).toEqual(old);
    expect(await openUploads(output)).toEqual([]);
  });

  it("never shows a mix when killed in its commit, which the next run finishes", async () => {
    const output = fresh();
    await convert(SOURCE, output, { to: "hf", config: llama.folder, dtype: "bfloat16", maxShardSize: 1500 });
    const fault = ({ method, url }) => {
      if (method !== "POST" || !/00002-of.*uploadId/.test(url)) return undefined;
      job.child.kill("SIGKILL");
      return "busy";
    };
    const job = await through({ fault }, ["convert", SOURCE, output, ...TO_HF, "--overwrite"]);
    expect((await job.ended).status).toBe("SIGKILL");
    expect((await refusal(open(output))).message).toMatch(/no index/);
    expect((await refusal(convert(SOURCE, output, { to: "hf" }))).code).toBe("exists");
    expect(await describeTensors(output)).toEqual(expected);
  });

  it("does not replace an object that another writer made meanwhile", async () => {
    const output = await locate(`${fresh()}/all.safetensors`);
    const original = output.storage.uploads.complete;
    const uploads = {
      ...output.storage.uploads,
      complete: (...args) => output.write("theirs", { sync: true }).then(() => original(...args)),
    };
    const racing = new Place({ ...output.storage, uploads }, output.path);
    expect((await refusal(convertPlaces(await locate(SOURCE), racing, {}))).code).toBe("exists");
    expect(await output.readText()).toBe("theirs");
  });

  it.each([`s3://${BUCKET}//llama`, `s3://${BUCKET}/./llama`, `S3://${BUCKET}/llama`])(
    "does not overwrite its source, spelt %s",
    async (output) => {
      const error = await refusal(convert(SOURCE, output, { to: "dcp", weightsOnly: true, overwrite: true }));
      expect(error.reason).toContain("the destination is the source");
    },
  );

  it("names a missing bucket and a missing key", async () => {
    expect((await refusal(open("s3://no-such-bucket/x"))).code).toBe("not-found");
    expect((await refusal(open(fresh()))).message).toMatch(/s3:\/\/checkpoints\/test-\d+: no such file/);
  });
});

it("holds a Checkpointer's run, with retention, across rank counts", async () => {
  const run = fresh();
  const stateOf = ({ rank, size }, value) => {
    const rows = 6 / size;
    const data = Float32Array.from({ length: rows * 2 }, (_, index) => value * (rank * rows * 2 + index));
    return {
      data,
      state: { model: { weight: shard(data, { shape: [6, 2], offset: [rank * rows, 0], size: [rows, 2] }) } },
    };
  };
  await runRanks(2, async (group) => {
    await using checkpointer = new Checkpointer(run, { group, keep: 1 });
    for (const iteration of [1, 2]) await checkpointer.save(stateOf(group, iteration).state, { iteration });
    await checkpointer.saveAsync(stateOf(group, 3).state, { iteration: 2 });
  });
  expect(await visible(run)).toEqual(["iter_0000002", "latest_checkpointed_iteration.txt"]);
  await runRanks(3, async (group) => {
    await using checkpointer = new Checkpointer(run, { group });
    const { data, state } = stateOf(group, 0);
    expect(await checkpointer.load(state)).toMatchObject({ iteration: 2 });
    expect(data).toEqual(stateOf(group, 3).data);
  });
});
