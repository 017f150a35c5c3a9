// The last minute of /metrics, as three small plots.

import { readMetrics } from "./api.js";

const SECONDS = 60;
const HEIGHT = 20;

/** Draws the named fields of the samples, on a scale that reaches at least `least`. */
function plot(id, samples, fields, least, caption) {
  const figure = document.getElementById(id);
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

function draw(samples) {
  const { rate, running, waiting, cache } = samples.at(-1);
  plot("throughput", samples, ["rate"], 1, `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`);
  plot("queue", samples, ["running", "waiting"], 2, `${running} running, ${waiting} waiting`);
  plot("cache", samples, ["cache"], 1, `${cache.toFixed(1)}% in use`);
}

export async function plotForever() {
  const connection = document.getElementById("connection");
  let samples = [];
  for (; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    if (document.hidden) continue;
    const metrics = await readMetrics().catch(() => null);
    connection.textContent = metrics ? "last minute" : "not answering";
    if (!metrics) continue;
    const time = performance.now() / 1000;
    const total = metrics.generation_tokens_total;
    const last = samples.at(-1);
    samples = samples.filter((sample) => sample.time > time - SECONDS - 2);
    samples.push({
      time,
      total,
      // The counter starts again when the server does.
      rate: last ? Math.max(0, total - last.total) / (time - last.time) : 0,
      running: metrics.num_requests_running,
      waiting: metrics.num_requests_waiting,
      cache: 100 * metrics.kv_cache_usage_perc,
    });
    draw(samples);
  }
}
