import { RestitchError, toErrorRecord, withDetails } from "../errors.ts";
import type { Call, Command } from "./call.ts";

/** What Python sends. `id` names the call, and `question` one of the requests that the call made. */
export type Incoming =
  | { kind: "call"; id: number; command: string; args: never; progress: boolean }
  | { kind: "answer"; id: number; question: number; value: unknown }
  | { kind: "cancel"; id: number };

interface Running {
  readonly controller: AbortController;
  readonly questions: Map<number, { resolve(value: never): void; reject(reason: unknown): void }>;
}

/** Runs calls side by side until the input ends. Those still running are then aborted, and not waited for. */
export async function serve(
  commands: Readonly<Record<string, () => Promise<Command>>>,
  input: AsyncIterable<Incoming>,
  send: (message: object) => void,
): Promise<void> {
  const calls = new Map<number, Running>();
  let lastQuestion = 0;

  async function run({ id, command, args, progress }: Incoming & { kind: "call" }): Promise<void> {
    const running: Running = { controller: new AbortController(), questions: new Map() };
    const { signal } = running.controller;
    const call: Call = {
      signal,
      onProgress: progress ? (value) => send({ kind: "progress", id, value }) : undefined,
      ask: (request, value) =>
        new Promise((resolve, reject) => {
          signal.throwIfAborted();
          running.questions.set(++lastQuestion, { resolve, reject });
          send({ kind: "ask", id, question: lastQuestion, request, value });
        }),
    };
    calls.set(id, running);
    try {
      send({ kind: "result", id, value: await (await commands[command]())(args, call) });
    } catch (thrown) {
      const error = withDetails(thrown, {});
      const bug = error instanceof Error && !(error instanceof RestitchError);
      send({ kind: "error", id, value: bug ? { code: "internal", reason: error.stack } : toErrorRecord(error) });
    } finally {
      calls.delete(id);
    }
  }

  for await (const message of input) {
    const running = calls.get(message.id);
    if (message.kind === "call") void run(message);
    else if (running && message.kind === "cancel") abort(running, "the call was interrupted");
    else if (running && message.kind === "answer") {
      running.questions.get(message.question)?.resolve(message.value as never);
      running.questions.delete(message.question);
    }
  }
  for (const running of calls.values()) abort(running, "the Python process has gone");
}

function abort({ controller, questions }: Running, reason: string): void {
  controller.abort(new RestitchError("io", reason));
  for (const { reject } of questions.values()) reject(controller.signal.reason);
}
