"use strict";
// The plots of a connection's commands over time. A bin is an interval of the series' width.

const PLOT = { width: 520, height: 150, left: 64, right: 14, top: 8, bottom: 20 };

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function scaled(value, units, smallest) {
  const step = Math.floor(Math.log10(value / smallest || 1) / 3 + 1e-9);
  const index = Math.max(0, Math.min(units.length - 1, step));
  return `${Number((value / smallest / 1000 ** index).toPrecision(3))} ${units[index]}`;
}

const duration = (seconds) => scaled(seconds, ["us", "ms", "s"], 1e-6);
const rate = (octets) => scaled(octets, ["B/s", "kB/s", "MB/s", "GB/s"], 1);

// Round numbers from 0 up to the first that is not below `most`.
function ticks(most, about) {
  const power = 10 ** Math.floor(Math.log10(most / about));
  const step = power * [1, 2, 5, 10].find((each) => each * power * about >= most * (1 - 1e-9));
  return Array.from({ length: Math.ceil(most / step - 1e-9) + 1 }, (_, index) => index * step);
}

// Draws the axes. `height` takes a value to its share of the height, and `marks` draws one bin.
function plot(bins, times, levels, height, label, marks) {
  const { width, left, right, top, bottom } = PLOT;
  const floor = PLOT.height - bottom;
  const x = (time) => left + ((width - left - right) * time) / times.at(-1);
  const y = (value) => floor - (floor - top) * height(value);
  const svg = shape("svg", { viewBox: `0 0 ${width} ${PLOT.height}`, role: "img" });
  for (const level of levels) {
    svg.append(shape("line", { x1: left, x2: width - right, y1: y(level), y2: y(level) }));
    svg.append(shape("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, label(level)));
  }
  for (const time of times) {
    const anchor = time === times.at(-1) ? "end" : "middle";
    const text = time ? duration(time) : "0";
    svg.append(shape("text", { x: x(time), y: floor + 15, "text-anchor": anchor }, text));
  }
  for (const bin of bins) {
    const group = shape("g", {});
    group.append(shape("title", {}, bin.words), ...marks(bin, x, y));
    group.onclick = bin.onclick;
    svg.append(group);
  }
  return svg;
}

function latencyPlot(bins, times) {
  const least = Math.max(1e-6, Math.min(...bins.map((bin) => bin.mean)));
  const low = Math.floor(Math.log10(least));
  const high = Math.max(low + 1, Math.ceil(Math.log10(Math.max(...bins.map((bin) => bin.worst)))));
  const levels = Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  const height = (value) => (Math.log10(Math.max(least, value, 10 ** low)) - low) / (high - low);
  const level = (value) => (value <= 10 ** low ? 0 : height(value));
  return plot(bins, times, levels, level, duration, (bin, x, y) => {
    const cx = x((bin.from + bin.to) / 2);
    return [
      shape("circle", { cx, cy: y(bin.mean), r: 1.5, class: "mean" }),
      shape("circle", { cx, cy: y(bin.worst), r: 3, class: bin.failed ? "failed" : "worst" }),
    ];
  });
}

function throughputPlot(bins, times) {
  const levels = ticks(Math.max(1, ...bins.map((bin) => bin.rate)), 4);
  return plot(bins, times, levels, (value) => value / levels.at(-1), rate, (bin, x, y) => {
    const width = Math.max(1.5, x(bin.to) - x(bin.from));
    return [shape("rect", { x: x(bin.from), y: y(bin.rate), width, height: y(0) - y(bin.rate) })];
  });
}

// Returns the two plots. Time counts from `origin`, and a click passes a packet to `onPacket`.
function plots(series, origin, onPacket) {
  const bins = series.bins.map(([index, count, failed, octets, latencies, worst, packet]) => {
    const from = Math.max(0, series.start - origin) + index * series.width;
    const bin = { from, to: from + series.width, failed, worst };
    Object.assign(bin, { mean: latencies / count, rate: octets / series.width });
    bin.words = `${count} answered, ${failed} failed, ${rate(bin.rate)}`;
    bin.words += `; mean ${duration(bin.mean)}, worst ${duration(worst)} (packet ${packet})`;
    bin.onclick = () => onPacket(packet);
    return bin;
  });
  const times = ticks(bins.at(-1).to, 6);
  return [latencyPlot(bins, times), throughputPlot(bins, times)];
}
