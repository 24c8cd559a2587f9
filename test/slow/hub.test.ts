import fs from "node:fs";
import { describe, expect, test, vi } from "vitest";
import { Checkpointer, convert, diff, open, verify } from "../../src/index.ts";
import { locate } from "../../src/storage/locate.ts";
import { Place } from "../../src/storage/place.ts";
import { filesIn, send, startHub } from "../hub/server.ts";
import { readConformance } from "../storage/conformance.ts";
import { refusal } from "../support/checkpoints.ts";
import { describeTensors, expectTensors, fixture, readJson, sha256 } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const LLAMA = fixture("hf/llama-gqa");
const FILES = filesIn(LLAMA.source);
const WEIGHTS = FILES.get("model.safetensors");
const MODEL = "hf://org/llama";

async function hubWithLlama(options = {}) {
  const started = await startHub(options);
  const commit = started.publish("org/llama", FILES);
  return { ...started, commit, cached: `${started.hubCache}/models--org--llama` };
}

async function expectCopy(source = MODEL, options = {}) {
  const output = `${scratch()}/out`;
  const result = await convert(source, output, { to: "hf", sync: false, ...options });
  expectTensors(await describeTensors(output), LLAMA.tensors);
  return result;
}

const isWholeDownload = ({ headers }) => headers.range?.endsWith(`-${WEIGHTS.length - 1}`);

describe("the Hub", () => {
  let started, located, stored;
  const storage = {
    stat: (path) => located.storage.stat(path),
    open: (path, info) => located.storage.open(path, info),
  };
  readConformance(
    async () => {
      [started, stored] = [await startHub(), new Map()];
      started.publish("org/llama", stored);
      located = await locate(MODEL);
      return new Place(storage as never, MODEL);
    },
    // A commit cannot change, but a faulty mirror can serve other bytes for it. Sharing `stored` does that.
    async (file, content) => {
      started.publish("org/llama", stored.set(file.path.slice(MODEL.length + 1), content));
      located = await locate(MODEL);
    },
  );
});

test("opening reads headers only, by range", async () => {
  const { cdn, cached } = await hubWithLlama();
  expect([...(await open(MODEL)).tensors.keys()].sort()).toEqual(Object.keys(LLAMA.tensors).sort());
  const ends = cdn.requests.map(({ range }) => Number(range.split("-")[1]));
  expect(Math.max(...ends)).toBeLessThan(8 + Number(WEIGHTS.readBigUInt64LE()));
  expect(fs.existsSync(`${cached}/blobs/${sha256(WEIGHTS)}`)).toBe(false);
  await expectCopy(`${LLAMA.source}/model.safetensors`, { config: MODEL });
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  expect((await refusal(open(MODEL))).message).toMatch(/weights are not in the cache/);
});

test.each([false, true])(
  "a conversion fills Python's cache, and then needs no network (a mirror: %s)",
  async (namesOnly) => {
    const { hub, cdn, cached, commit } = await hubWithLlama({ namesOnly });
    await expectCopy();
    expect(fs.readFileSync(`${cached}/refs/main`, "utf8")).toBe(commit);
    expect(fs.readlinkSync(`${cached}/snapshots/${commit}/model.safetensors`)).toBe(`../../blobs/${sha256(WEIGHTS)}`);
    const snapshot = filesIn(`${cached}/snapshots/${commit}`);
    expect([...FILES.keys()].filter((name) => !snapshot.get(name)?.equals(FILES.get(name)))).toEqual([]);

    cdn.requests.length = 0;
    await expectCopy();
    expect(cdn.requests).toEqual([]);
    hub.requests.length = 0;
    vi.stubEnv("HF_HUB_OFFLINE", "1");
    await expectCopy();
    expect((await refusal(open("hf://org/other"))).message).toMatch(/not in the cache.*HF_HUB_OFFLINE/);
    expect(hub.requests).toEqual([]);
  },
);

test("a file that a mirror lists and does not hold fails only a job that needs it and has no copy", async () => {
  const { hub, publish } = await startHub({ namesOnly: true });
  publish("org/llama", new Map(FILES).set("onnx/model.onnx", Buffer.from("graph")));
  const withhold = (name) => {
    hub.fault = ({ url }, response) => url.endsWith(name) && response.writeHead(404).end();
  };
  for (const name of ["/config.json", "/model.safetensors"]) {
    withhold(name);
    expect((await refusal(expectCopy())).message).toMatch(new RegExp(`${name}: .*404.*lists the file`));
  }
  withhold("/model.onnx");
  expect((await expectCopy()).warnings).toEqual([]);
  withhold("/model.safetensors");
  expect((await expectCopy()).warnings.join()).toMatch(/cached files/);
});

test("HF_HUB_CACHE is used, also when the Hub is down", async () => {
  const { hub, commit } = await hubWithLlama();
  const cache = scratch();
  fs.cpSync(LLAMA.source, `${cache}/models--org--llama/snapshots/${commit}`, { recursive: true });
  vi.stubEnv("HF_HUB_CACHE", cache);
  hub.close();
  expect((await expectCopy(`${MODEL}@${commit}`)).warnings.join()).toMatch(/could not be reached/);
});

test("a cached commit needs no request, and a cached branch outlasts any refusal but an unknown revision", async () => {
  const { hub, commit } = await hubWithLlama();
  await expectCopy();
  hub.requests.length = 0;
  await expectCopy(`${MODEL}@${commit}`);
  expect(hub.requests).toEqual([]);
  for (const status of [401, 429]) {
    hub.fault = (_, response) => response.writeHead(status, { ratelimit: '"api";r=0;t=300' }).end();
    expect((await open(MODEL)).warnings.join()).toMatch(new RegExp(`cached files.*${status}`));
  }
  hub.fault = (_, response) => response.writeHead(404, { "x-error-code": "RevisionNotFound" }).end();
  expect((await refusal(open(MODEL))).code).toBe("not-found");
});

test("an address may name the repository's type, and the cache's path a variable", async () => {
  const { publish } = await hubWithLlama();
  const commit = publish("datasets/org/set", FILES);
  const cache = scratch();
  vi.stubEnv("WORK", cache);
  vi.stubEnv("HF_HUB_CACHE", "$WORK/hub");
  for (const address of ["hf://models/org/llama", "hf://datasets/org/set"]) await expectCopy(address);
  for (const name of ["models--org--llama", "datasets--org--set"])
    expect(fs.readFileSync(`${cache}/hub/${name}/refs/main`, "utf8")).toBe(commit);
  expect((await refusal(open("hf://buckets/org/b"))).message).toMatch(/buckets cannot be read/);
});

test("a cached file that another process stores again is still good", async () => {
  const { cached } = await hubWithLlama();
  await expectCopy();
  const checkpoint = await open(MODEL);
  fs.utimesSync(`${cached}/blobs/${sha256(WEIGHTS)}`, 1, 1);
  const { data } = await checkpoint.tensor("model.norm.weight").read();
  expect(sha256(data)).toBe(LLAMA.tensors["model.norm.weight"].sha256);
});

test("a revision may be a branch, a pull request or a commit, and a path may follow", async () => {
  const { publish, commit } = await hubWithLlama();
  const qwen = fixture("hf/qwen3");
  for (const revision of ["v2", "refs/pr/3"]) {
    publish("org/llama", filesIn(qwen.source), revision);
    expectTensors(await describeTensors(`${MODEL}@${revision}`), qwen.tensors);
  }
  expectTensors(await describeTensors(`${MODEL}@${commit}/model.safetensors`), LLAMA.tensors);
});

test("it is taken wherever a path is", async () => {
  const { publish } = await hubWithLlama();
  expect((await verify(MODEL)).ok).toBe(true);
  expect((await diff(MODEL, LLAMA.source)).differences).toEqual([]);
  for (const config of [MODEL, `${MODEL}/config.json`]) {
    const { files } = await expectCopy(`${LLAMA.source}/model.safetensors`, { config });
    expect(files.map(({ name }) => name)).toContain("config.json");
  }

  const lora = fixture("hf/peft-lora");
  publish("org/base", filesIn(`${lora.folder}/base`));
  publish("org/adapter", filesIn(lora.source));
  const merged = `${scratch()}/merged`;
  await convert("hf://org/base", merged, { to: "hf", mergeLora: "hf://org/adapter", sync: false });
  expectTensors(await describeTensors(merged), readJson(`${lora.folder}/expected-merged.json`).tensors);

  const { dtype, shape, data } = await (await open(LLAMA.source)).tensor("model.norm.weight").read();
  const weight = { dtype, shape, data: data.slice().fill(0 as never) };
  await using checkpointer = new Checkpointer(scratch());
  await checkpointer.load({ "model.norm.weight": weight }, { from: MODEL, strict: false });
  expect(weight.data).toEqual(data);
});

describe("faults", () => {
  test.each([
    [401, "io", /401.*needs HF_TOKEN/],
    [404, "not-found", /404.*name and revision/],
    [429, "io", /429.*Try again later/],
  ])("%i is explained", async (status, code, message) => {
    const { hub } = await hubWithLlama();
    hub.fault = (_, response) => response.writeHead(status, { "retry-after": 0 }).end();
    expect(await refusal(open(MODEL))).toMatchObject({ code, file: MODEL, message: expect.stringMatching(message) });
    expect(hub.requests.length > 1).toBe(status === 429);
  });

  test("429 and 503 are waited out", async () => {
    const { hub, cdn } = await hubWithLlama();
    for (const [server, status] of [
      [hub, 429],
      [cdn, 503],
    ] as const)
      server.fault = (_, response) =>
        server.requests.length % 2 && response.writeHead(status, { "retry-after": 0 }).end();
    await expectCopy();
  });

  test("the time in RateLimit is waited for only once the limit is reached", async () => {
    const { hub } = await hubWithLlama();
    const answers = [
      [503, '"api";r=0;t=300'],
      [429, '"api";r=9;t=300'],
    ] as const;
    hub.fault = (_, response) => {
      const [status, ratelimit] = answers[hub.requests.length - 1] ?? [];
      return status && response.writeHead(status, { ratelimit }).end();
    };
    expect((await open(MODEL)).format).toBe("hf");
  });

  test("a cut download goes on from where it stopped, within a run and after one", async () => {
    const { cdn } = await hubWithLlama();
    const limit = WEIGHTS.length >> 2;
    const starts = [];
    cdn.fault = (request, response) => {
      if (!isWholeDownload(request)) return false;
      starts.push(Number(/\d+/.exec(request.headers.range)[0]));
      if (starts.length === 3) return response.writeHead(403).end();
      return send(request, response, WEIGHTS, { limit: starts.length < 3 ? limit : undefined });
    };
    expect((await refusal(expectCopy())).message).toMatch(/403/);
    await expectCopy();
    expect(starts).toEqual([0, limit, 2 * limit, 2 * limit]);
  });

  test("the token goes to the Hub, and not to the host that it redirects to", async () => {
    const { hub, cdn } = await hubWithLlama();
    vi.stubEnv("HF_TOKEN", "hf_test");
    await expectCopy();
    expect(new Set(hub.requests.map((it) => it.authorization))).toEqual(new Set(["Bearer hf_test"]));
    expect(new Set(cdn.requests.map((it) => it.authorization))).toEqual(new Set([undefined]));
  });

  test.each(["model.safetensors", "config.json"])(
    "a wrong hash of %s leaves no output and no cached copy",
    async (name) => {
      const { hub, cached, commit } = await hubWithLlama();
      const altered = Buffer.from(FILES.get(name));
      altered[altered.length - 1] ^= 0x2a;
      hub.fault = (request, response) => request.url.endsWith(`/${name}`) && send(request, response, altered);
      const folder = scratch();
      const error = await refusal(convert(MODEL, `${folder}/out`, { to: "hf" }));
      expect(error).toMatchObject({ code: "damaged", file: `${MODEL}@${commit}/${name}` });
      expect(fs.readdirSync(folder)).toEqual([]);
      expect(fs.existsSync(cached) ? [...filesIn(cached).values()] : []).not.toContainEqual(altered);
      hub.fault = undefined;
      await expectCopy();
    },
  );

  test("a listed name cannot lead out of the cache", async () => {
    const { publish } = await hubWithLlama();
    publish("org/llama", new Map([...FILES, ["../../x.json", Buffer.from("{}")]]));
    expect((await refusal(open(MODEL))).message).toMatch(/points outside/);
  });
});
