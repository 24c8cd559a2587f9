import type { HeadObjectCommandOutput, S3Client } from "@aws-sdk/client-s3";
import { RestitchError } from "../../errors.ts";
import { retryStrategy } from "./retries.ts";

export type Sdk = typeof import("@aws-sdk/client-s3");

export interface Connection {
  readonly sdk: Sdk;
  readonly client: S3Client;
}

/** Servers other than Amazon's rarely have a host name for each bucket. */
function addressesByPath({ AWS_S3_ADDRESSING_STYLE: style, ...env }: NodeJS.ProcessEnv): boolean {
  if (!style || style === "auto") return Boolean(env.AWS_ENDPOINT_URL_S3 ?? env.AWS_ENDPOINT_URL);
  if (style === "path" || style === "virtual") return style === "path";
  const reason = `AWS_S3_ADDRESSING_STYLE must be path, virtual or auto, not ${JSON.stringify(style)}`;
  throw new RestitchError("invalid", reason);
}

const UNSIGNED = {
  credentials: { accessKeyId: "", secretAccessKey: "" },
  signer: { sign: async <T>(request: T) => request },
};

/** Credentials, region and endpoint come from the SDK's standard settings. */
export async function connect(): Promise<Connection> {
  // The SDK would otherwise print a notice about Node 20.
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= "true";
  const sdk = await import("@aws-sdk/client-s3").catch((cause) => {
    const hint = "Install it with `npm install @aws-sdk/client-s3`";
    throw new RestitchError("unsupported", "s3:// needs the AWS SDK, which could not be loaded", { hint, cause });
  });
  const { env } = process;
  const probe = new sdk.S3Client({});
  const client = new sdk.S3Client({
    // A bucket elsewhere redirects, so any region will do to start with.
    region: await probe.config.region().catch(() => "us-east-1"),
    followRegionRedirects: true,
    forcePathStyle: addressesByPath(env),
    retryStrategy: retryStrategy(Number(env.AWS_MAX_ATTEMPTS) || undefined),
    ...(/^(1|on|yes|true)$/i.test(env.AWS_NO_SIGN_REQUEST ?? "") && UNSIGNED),
    // The request signature already covers each body, and many servers reject the newer checksums.
    requestChecksumCalculation: "WHEN_REQUIRED",
    responseChecksumValidation: "WHEN_REQUIRED",
    requestHandler: { connectionTimeout: 10_000, socketTimeout: 60_000 },
  });
  return { sdk, client };
}

export function addressOf(url: string): { Bucket: string; Key: string } {
  const [, Bucket = "", Key = ""] = /^s3:\/\/([^/]+)\/?(.*)$/is.exec(url) ?? [];
  return { Bucket, Key };
}

export function statusOf(error: unknown): number | undefined {
  return (error as { $metadata?: { httpStatusCode?: number } }).$metadata?.httpStatusCode;
}

/** Runs a request, and puts its failure in our words. */
export async function request<T>(file: string, send: () => Promise<T>): Promise<T> {
  try {
    return await send();
  } catch (cause) {
    throw explain(cause, file);
  }
}

export function headObject({ sdk, client }: Connection, path: string): Promise<HeadObjectCommandOutput | undefined> {
  return client.send(new sdk.HeadObjectCommand(addressOf(path))).catch((cause) => {
    if (statusOf(cause) !== 404) throw explain(cause, path);
    return undefined;
  });
}

export function explain(cause: unknown, file: string): RestitchError {
  if (cause instanceof RestitchError) return cause;
  const { name, message, code } = cause as NodeJS.ErrnoException;
  const status = statusOf(cause);
  if (name === "CredentialsProviderError") {
    const hint =
      "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, AWS_NO_SIGN_REQUEST=1";
    return new RestitchError("io", "no AWS credentials were found", { file, hint, cause });
  }
  if (status === 401 || status === 403) {
    const hint = "Check the credentials and the bucket's policy";
    return new RestitchError("io", `access is denied (${status})`, { file, hint, cause });
  }
  const missing = name === "NoSuchBucket" ? "no such bucket" : "no such object";
  if (status === 404) return new RestitchError("not-found", missing, { file, cause });
  const hint =
    status === 400 && addressesByPath(process.env) && (name === "Unknown" || /path.?style/i.test(name + message))
      ? "If the server takes only virtual-hosted URLs, set AWS_S3_ADDRESSING_STYLE=virtual"
      : undefined;
  const reason = `the request to S3 failed (${[status, code ?? name].filter(Boolean).join(" ")}: ${message})`;
  return new RestitchError("io", reason, { file, hint, cause });
}
