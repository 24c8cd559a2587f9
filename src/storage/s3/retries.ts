// The SDK's own strategy counts attempts, and gives up on a busy bucket after about 3 seconds.
import type { S3ClientConfig } from "@aws-sdk/client-s3";

type Strategy = Extract<NonNullable<S3ClientConfig["retryStrategy"]>, { acquireInitialRetryToken: unknown }>;
type Token = Awaited<ReturnType<Strategy["acquireInitialRetryToken"]>> & { readonly firstTried: number };

/** S3 answers 503 until it has scaled up, which takes time rather than attempts. */
const BUSY_FOR_MS = 90_000;
const MAX_ATTEMPTS = 8;
const FIRST_DELAY_MS = 50;
const MAX_DELAY_MS = 5000;

export function backoff(failures: number): number {
  return Math.min(FIRST_DELAY_MS * 2 ** failures, MAX_DELAY_MS) * (0.5 + Math.random() / 2);
}

function token(retries: number, firstTried: number): Token {
  return { firstTried, getRetryCount: () => retries, getRetryDelay: () => backoff(retries - 1) };
}

/** With `maxAttempts`, the user's own limit, time does not count. */
export function retryStrategy(maxAttempts: number | undefined): Strategy {
  return {
    acquireInitialRetryToken: async () => token(0, Date.now()),
    recordSuccess() {},
    async refreshRetryTokenForRetry(last, { error, errorType }) {
      const [attempts, { firstTried }] = [last.getRetryCount() + 1, last as Token];
      const status = error?.$metadata?.httpStatusCode;
      // An answer to HEAD has no body that could say `SlowDown`.
      const isBusy = errorType === "THROTTLING" || status === 503;
      const mayPass = isBusy || errorType === "TRANSIENT" || status === 409;
      const hasTime = isBusy && maxAttempts === undefined && Date.now() - firstTried < BUSY_FOR_MS;
      if (hasTime || (mayPass && attempts < (maxAttempts ?? MAX_ATTEMPTS))) return token(attempts, firstTried);
      throw error;
    },
  };
}
