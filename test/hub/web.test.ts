import fs from "node:fs";
import path from "node:path";
import { inspect } from "node:util";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { locateSource } from "../../src/formats/locate-source.ts";
import { convert, verify } from "../../src/index.ts";
import { withoutSecrets } from "../../src/secrets.ts";
import { transfer } from "../../src/storage/http/ranges.ts";
import { readConformance } from "../storage/conformance.ts";
import { refusal } from "../support/checkpoints.ts";
import { describeTensors, expectTensors, fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { send, serve, serveFolder } from "./server.ts";

const LLAMA = fixture("hf/llama-gqa");
const WEIGHTS = fs.readFileSync(`${LLAMA.source}/model.safetensors`);

describe("a web server", () => {
  let folder, server;
  readConformance(
    async () => {
      folder = scratch();
      server = await serveFolder(folder);
      return locateSource(server.url);
    },
    (file, content) => {
      const local = folder + file.path.slice(server.url.length);
      fs.mkdirSync(path.dirname(local), { recursive: true });
      fs.writeFileSync(local, content);
    },
  );
});

test("a folder converts with its config, verifies, and cannot be written", async () => {
  const { url } = await serveFolder(LLAMA.source);
  const output = `${scratch()}/out`;
  const { warnings } = await convert(url, output, { to: "hf", sync: false });
  expectTensors(await describeTensors(output), LLAMA.tensors);
  expect(fs.readdirSync(output)).toContain("config.json");
  expect(warnings.join()).toMatch(/cannot list a folder/);
  expect((await verify(url)).ok).toBe(true);
  for (const options of [{}, { overwrite: true, dryRun: true }])
    expect((await refusal(convert(output, url, { to: "hf", ...options }))).message).toMatch(/can only be read/);
});

test("a query and a password go with each request, and into no message", async () => {
  const server = await serveFolder(LLAMA.source);
  const address = (name) => `${server.url.replace("//", "//me:secret@")}/${name}?signature=secret`;
  expectTensors(await describeTensors(address("model.safetensors")), LLAMA.tensors);
  for (const { url, authorization } of server.requests)
    expect([url, authorization]).toEqual(["/model.safetensors?signature=secret", `Basic ${btoa("me:secret")}`]);
  expect((await refusal(describeTensors(address("absent.pt")))).message).not.toMatch(/secret/);
  server.fault = (_, response) => response.writeHead(302, { location: "/again?signature=secret" }).end();
  expect(inspect(await refusal(verify(address("model.safetensors"))), { depth: 9 })).not.toMatch(/secret/);
});

test.each([
  ["https://me:p@ss@host:8443/a@b?sig=x#y", "https://host:8443/a@b"],
  ["https://me:p/ss@host/a", "https://host/a"],
  ["ftp://token@host/a", "ftp://host/a"],
  ["hf://me:token@org/name@v1?token=x", "hf://org/name@v1"],
  ["hf://gpt2@v1", "hf://gpt2@v1"],
  ["s3://bucket/a:b@c#d?", "s3://bucket/a:b@c#d?"],
  ["runs/a@b?c=d", "runs/a@b?c=d"],
])("%s is shown as %s", (path, shown) => {
  expect(withoutSecrets(path)).toBe(shown);
});

test("a large file is asked for in bounded ranges", async () => {
  const server = await serve((_, response) => response.writeHead(400).end());
  await refusal(transfer({ name: "large", url: server.url, size: 60e9 }, 0, 60e9, () => {}));
  expect(server.requests.map(({ range }) => range)).toEqual([`bytes=0-${2 ** 30 - 1}`]);
});

test("a server that ignores ranges, and one that keeps cutting the connection, give the right bytes", async () => {
  const whole = await serve((_, response) => response.setHeader("content-length", WEIGHTS.length).end(WEIGHTS));
  const cutting = await serve((request, response) => send(request, response, WEIGHTS, { limit: WEIGHTS.length >> 2 }));
  for (const { url } of [whole, cutting]) expectTensors(await describeTensors(`${url}/m.safetensors`), LLAMA.tensors);
});

test("proxy settings are honoured", async () => {
  const [origin, proxy] = [await serveFolder(LLAMA.source), await serveFolder(LLAMA.source)];
  onTestFinished(() => void vi.unstubAllEnvs());
  for (const name of ["no_proxy", "NO_PROXY", "npm_config_no_proxy", "npm_config_http_proxy"])
    vi.stubEnv(name, undefined);
  vi.stubEnv("http_proxy", proxy.url);
  expectTensors(await describeTensors(origin.url), LLAMA.tensors);
  expect([origin.requests.length, proxy.requests[0].url]).toEqual([0, `${origin.url}/`]);
  vi.stubEnv("no_proxy", "127.0.0.1");
  await describeTensors(origin.url);
  expect(origin.requests).not.toEqual([]);
});
