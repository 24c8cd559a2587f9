import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { expect, test } from "vitest";
import { filesIn, serveFolder } from "../hub/server.ts";
import { start } from "../support/cli.ts";
import { describeTensors, expectTensors, FIXTURES, fixture, fixtureNames } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

test("over HTTP, each fixture is read in full or refused, and those with an index are read", async () => {
  const { url } = await serveFolder(FIXTURES);
  const read = [];
  for (const name of fixtureNames()) {
    const { source } = fixture(name);
    // The Trainer's ZeRO state lies in a folder that only a listing shows, so the exported weights beside it are read.
    if (name.startsWith("deepspeed/trainer")) continue;
    const [local, remote] = [source, url + source.slice(FIXTURES.length)].map((it) => describeTensors(it));
    const [expected, found] = await Promise.allSettled([local, remote]);
    if (found.status === "rejected") expect(found.reason.name, name).toBe("RestitchError");
    else expect(found, name).toEqual(expected);
    if (found.status === "fulfilled") read.push(name);
  }
  const indexed = [...fixtureNames("hf/"), ...fixtureNames("dcp/fsdp2")];
  expect(read).toEqual(expect.arrayContaining(indexed));
});

test("over TLS, a certificate must be trusted, and a redirect must stay secure", async () => {
  const [key, cert] = ["key", "cert"].map((name) => `${scratch()}/${name}.pem`);
  const request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1";
  execFileSync("openssl", [...request.split(" "), "-keyout", key, "-out", cert], { stdio: "pipe" });
  const { source, tensors } = fixture("hf/llama-gqa");
  const secure = await serveFolder(source, { key: fs.readFileSync(key), cert: fs.readFileSync(cert) });
  const inspect = (authority) =>
    start(["inspect", secure.url, "--json", "--hash"], { NODE_EXTRA_CA_CERTS: authority, no_proxy: "127.0.0.1" }).ended;

  expectTensors(JSON.parse((await inspect(cert)).stdout).tensors, tensors);
  expect((await inspect("")).stderr).toMatch(/certificate.*NODE_EXTRA_CA_CERTS/);
  const plain = await serveFolder(source);
  secure.fault = ({ url }, response) => response.writeHead(302, { location: plain.url + url }).end();
  expect((await inspect(cert)).stderr).toMatch(/not secure/);
  expect(plain.requests).toEqual([]);
});

test("no command shows or stores a URL's password or signature", async () => {
  const { source } = fixture("hf/llama-gqa");
  const server = await serveFolder(source);
  const url = `${server.url.replace("//", "//me:SECRET@")}/?signature=SECRET`;
  const folder = scratch();
  const commands = [
    ["diff", url, fixture("hf/qwen3").source],
    ["inspect", url, "--json"],
    ["verify", url, "--json"],
    ["latest", url, "--json", "--verbose"],
    ["import", url, "--output", `${folder}/imported`, "--json"],
    ["convert", source, `${folder}/out`, "--to", "hf", "--config", url, "--json"],
    ["convert", source, `${folder}/other`, "--to", "hf", "--rules", url, "--json", "--verbose"],
    ["convert", source, `${folder}/other`, "--to", url],
    ["inspect", url.replace("http", "ftp"), "--json"],
  ];
  for (const args of commands) {
    const { stdout, stderr } = await start(args, { no_proxy: "127.0.0.1", RESTITCH_CACHE: folder }).ended;
    expect(stdout + stderr, args.join(" ")).toMatch(/./);
    expect(stdout + stderr, args.join(" ")).not.toContain("SECRET");
  }
  const stored = [...filesIn(folder)];
  expect(stored.map(([name]) => name).join()).toContain(".import.json");
  expect(stored.filter(([name, content]) => (name + content).includes("SECRET"))).toEqual([]);
});
