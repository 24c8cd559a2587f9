// A real S3 server on loopback, started once for the suite, and a proxy that makes it misbehave.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import net from "node:net";
import os from "node:os";
import path from "node:path";
import { setTimeout } from "node:timers/promises";
import { CreateBucketCommand, PutObjectCommand, S3Client } from "@aws-sdk/client-s3";
import { CACHE } from "../interop/support/environment.ts";

const VERSION = "4.18";
const KEYS = { accessKeyId: "test", secretAccessKey: "testtest" };
export const BUCKET = "checkpoints";

/** Static credentials, and no way for the SDK to look for others. */
export const environmentFor = (endpoint: string) => ({
  AWS_ENDPOINT_URL: endpoint,
  AWS_REGION: "us-east-1",
  AWS_ACCESS_KEY_ID: KEYS.accessKeyId,
  AWS_SECRET_ACCESS_KEY: KEYS.secretAccessKey,
  AWS_EC2_METADATA_DISABLED: "true",
  AWS_CONFIG_FILE: os.devNull,
  AWS_SHARED_CREDENTIALS_FILE: os.devNull,
  AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: "true",
});

export const clientFor = (endpoint: string) =>
  new S3Client({ endpoint, region: "us-east-1", forcePathStyle: true, credentials: KEYS });

/** The path of a program in a package of conda-forge, which is installed on first use. */
export function installed(name: string, version: string, program = name): string {
  const prefix = path.join(CACHE, `${name}-${version}`);
  const file = path.join(prefix, "bin", program);
  const channel = ["--override-channels", "-c", "conda-forge"];
  if (!fs.existsSync(file))
    execFileSync("micromamba", ["create", "-y", "-q", "-p", prefix, ...channel, `${name}=${version}`]);
  return file;
}

const isFree = (port: number) =>
  new Promise((resolve) => {
    const server = net.createServer().on("error", () => resolve(false));
    server.listen(port, "127.0.0.1", () => server.close(() => resolve(true)));
  });

/** SeaweedFS takes four ports, and each of them plus 10,000. */
async function freePorts(): Promise<number[]> {
  for (let first = 18300; ; first += 4) {
    const ports = [0, 1, 2, 3].map((offset) => first + offset);
    if ((await Promise.all(ports.flatMap((port) => [port, port + 10_000]).map(isFree))).every(Boolean)) return ports;
  }
}

export async function startS3() {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), "restitch-s3-"));
  const identity = {
    name: "test",
    credentials: [{ accessKey: KEYS.accessKeyId, secretKey: KEYS.secretAccessKey }],
    actions: ["Admin", "Read", "Write", "List"],
  };
  fs.writeFileSync(path.join(folder, "s3.json"), JSON.stringify({ identities: [identity] }));
  const [master, volume, filer, s3] = await freePorts();
  const flags = {
    dir: folder,
    ip: "127.0.0.1",
    "ip.bind": "127.0.0.1",
    "master.telemetry": false,
    "master.volumeSizeLimitMB": 1024,
    "master.port": master,
    "volume.max": 0,
    "volume.port": volume,
    "filer.port": filer,
    s3: true,
    "s3.port": s3,
    "s3.port.iceberg": 0,
    "s3.config": "s3.json",
  };
  const args = Object.entries(flags).map(([name, value]) => `-${name}=${value}`);
  const child = spawn(installed("seaweedfs", VERSION, "weed"), ["server", ...args], {
    cwd: folder,
    stdio: "ignore",
    env: { ...process.env, TMPDIR: folder },
  });
  const exited = once(child, "exit");
  const stop = async () => {
    child.kill("SIGKILL");
    await exited;
    fs.rmSync(folder, { recursive: true, force: true });
  };
  const endpoint = `http://127.0.0.1:${s3}`;
  Object.assign(process.env, environmentFor(endpoint));
  const client = clientFor(endpoint);
  for (let attempt = 0; ; attempt++) {
    try {
      await client.send(new CreateBucketCommand({ Bucket: BUCKET })).catch(() => {});
      await client.send(new PutObjectCommand({ Bucket: BUCKET, Key: "ready", Body: "yes".repeat(1000) }));
      return { endpoint, folder, stop };
    } catch (error) {
      if (attempt < 120 && child.exitCode === null) await setTimeout(1000);
      else await stop().then(() => Promise.reject(error));
    }
  }
}

/** "busy" is a 503. "cut" breaks the connection in the middle of the reply, after the server has acted. */
export type Fault = "busy" | "cut" | "denied" | undefined;

export async function startProxy(
  endpoint: string,
  { delay = 0, fault = (_request: http.IncomingMessage): Fault => undefined } = {},
) {
  const agent = new http.Agent({ keepAlive: true });
  const server = http.createServer(async (request, response) => {
    const chosen = fault(request);
    if (chosen === "busy" || chosen === "denied") {
      const [status, code] = chosen === "busy" ? [503, "SlowDown"] : [403, "AccessDenied"];
      request.resume().on("end", () => response.writeHead(status).end(`<Error><Code>${code}</Code></Error>`));
      return;
    }
    if (delay > 0) await setTimeout(delay);
    const { expect: _, ...headers } = request.headers;
    const upstream = http.request(endpoint + request.url, { method: request.method, headers, agent }, (reply) => {
      if (chosen !== "cut") {
        reply.pipe(response.writeHead(reply.statusCode, reply.headers));
      } else if (reply.statusCode === 206) {
        response.writeHead(reply.statusCode, reply.headers);
        reply.once("data", (chunk) => response.write(chunk.subarray(0, chunk.length >> 1), () => response.destroy()));
      } else {
        reply.resume().on("end", () => response.destroy());
      }
    });
    request.pipe(upstream).on("error", () => response.destroy());
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const stop = () => {
    agent.destroy();
    server.closeAllConnections();
    server.close();
  };
  return { endpoint: `http://127.0.0.1:${(server.address() as net.AddressInfo).port}`, stop };
}
