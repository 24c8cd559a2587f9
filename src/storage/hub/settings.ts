// The environment variables of Python's huggingface_hub, with its defaults.

import fs from "node:fs";
import { homedir } from "node:os";
import path from "node:path";
import { attempt, RestitchError } from "../../errors.ts";

export interface HubSettings {
  readonly endpoint: string;
  readonly token: string | undefined;
  readonly cache: string;
  readonly offline: boolean;
}

function isOn(value: string | undefined): boolean {
  return /^(1|on|yes|true)$/i.test(value ?? "");
}

/** As Python's `expanduser` and `expandvars` do. A variable that is not set stays as it is written. */
function expanded(file: string): string {
  const value = (written: string, bare?: string, braced?: string): string =>
    process.env[bare ?? braced ?? ""] ?? written;
  return path.resolve(file.replace(/^~(?=$|[/\\])/, homedir()).replace(/\$(?:(\w+)|\{([^}]*)\})/g, value));
}

export function userCacheFolder(): string {
  return expanded(process.env.XDG_CACHE_HOME || "~/.cache");
}

export function hubSettings(): HubSettings {
  const { env } = process;
  const home = expanded(env.HF_HOME || path.join(userCacheFolder(), "huggingface"));
  const endpoint = (env.HF_ENDPOINT || "https://huggingface.co").replace(/\/+$/, "");
  if (!/^https?:\/\//.test(endpoint) || !URL.canParse(endpoint)) {
    throw new RestitchError("invalid", "HF_ENDPOINT is not an http:// or https:// URL");
  }
  const token = isOn(env.HF_HUB_DISABLE_IMPLICIT_TOKEN)
    ? undefined
    : env.HF_TOKEN ||
      env.HUGGING_FACE_HUB_TOKEN ||
      attempt(() => fs.readFileSync(expanded(env.HF_TOKEN_PATH || path.join(home, "token")), "utf8"));
  return {
    endpoint,
    token: token?.replace(/\s/g, "") || undefined,
    cache: expanded(env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || path.join(home, "hub")),
    offline: isOn(env.HF_HUB_OFFLINE) || isOn(env.TRANSFORMERS_OFFLINE),
  };
}
