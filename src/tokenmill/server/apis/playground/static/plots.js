// The last minute of /metrics, as three small plots.

import { byId } from "./dom.js";

const SECONDS = 60;
const HEIGHT = 20;

let samples = [];

/** Draws the named fields of the samples, on a scale that reaches at least `least`. */
function draw(id, fields, least, caption) {
  const figure = byId(id);
  const now = samples.at(-1).time;
  const top = Math.max(least, ...samples.flatMap((sample) => fields.map((field) => sample[field])));
  figure.querySelector("span").textContent = caption;
  figure.querySelectorAll("path").forEach((path, index) => {
    const points = samples.map((sample) => [
      SECONDS - (now - sample.time),
      HEIGHT * (0.97 - (0.87 * sample[fields[index]]) / top),
    ]);
    // The outline closes outside the picture, so that only the curve shows.
    const closing = `H${SECONDS + 1}V${HEIGHT + 1}H${points[0][0]}`;
    path.setAttribute("d", `M${points.join("L")}${closing}`);
  });
}

function clear() {
  samples = [];
  for (const caption of document.querySelectorAll("figcaption span")) caption.textContent = "no data";
  for (const path of document.querySelectorAll("figure path")) path.removeAttribute("d");
}

/** Takes what `readMetrics` gave, or null if the server did not answer. */
export function plot(metrics) {
  byId("connection").textContent = metrics ? "last minute" : "not answering";
  if (!metrics) return clear();
  const sum = (name) => metrics(name).reduce((total, value) => total + value, 0);
  const time = performance.now() / 1000;
  const total = sum("generation_tokens_total");
  const last = samples.at(-1);
  // The counter starts again when the server does.
  const rate = last ? Math.max(0, total - last.total) / (time - last.time) : 0;
  const [running, waiting] = ["num_requests_running", "num_requests_waiting"].map(sum);
  const cache = 100 * Math.max(0, ...metrics("kv_cache_usage_perc"));
  samples = samples.filter((sample) => sample.time > time - SECONDS - 2);
  samples.push({ time, total, rate, running, waiting, cache });
  draw("throughput", ["rate"], 1, `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`);
  draw("queue", ["running", "waiting"], 2, `${running} running, ${waiting} waiting`);
  draw("cache", ["cache"], 1, `${cache.toFixed(1)}% in use`);
}
