// Preloaded into a measured process: on exit it writes its peak resident bytes to descriptor 3.
const fs = require("node:fs");

function peakKibibytes() {
  // On Linux maxRSS starts from the parent's size, because it survives exec.
  if (process.platform !== "linux") return process.resourceUsage().maxRSS;
  return Number(/VmHWM:\s*(\d+)/.exec(fs.readFileSync("/proc/self/status", "utf8"))[1]);
}

if (require("node:worker_threads").isMainThread) {
  process.on("exit", () => fs.writeSync(3, String(peakKibibytes() * 1024)));
}
