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

// Draws the axes. `height` takes a value to its share of the height, and `marks` draws one bin:
// it returns pairs of a shape and the command that a click on it leads to.
function plot(bins, times, levels, height, label, onCommand, marks) {
  const { width, left, right, top, bottom } = PLOT;
  const floor = PLOT.height - bottom;
  const x = (time) => left + ((width - left - right) * time) / times.at(-1);
  const y = (value) => floor - (floor - top) * height(value);
  const svg = shape("svg", { viewBox: `0 0 ${width} ${PLOT.height}`, tabindex: 0, role: "group" });
  svg.setAttribute("aria-label", "A plot. The left and right arrow keys go through its commands.");
  for (const level of levels) {
    svg.append(shape("line", { x1: left, x2: width - right, y1: y(level), y2: y(level) }));
    svg.append(shape("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, label(level)));
  }
  for (const time of times) {
    const anchor = time === times.at(-1) ? "end" : "middle";
    const text = time ? duration(time) : "0";
    svg.append(shape("text", { x: x(time), y: floor + 15, "text-anchor": anchor }, text));
  }
  const groups = bins.flatMap((bin) =>
    marks(bin, x, y).map(([mark, command]) => {
      const group = shape("g", {});
      group.append(shape("title", {}, `${command.name}, ${duration(command.latency)}; ${bin.words}`), mark);
      return Object.assign(group, { command });
    }),
  );
  svg.append(...groups);
  // A failure is drawn last, so that no other dot hides it.
  svg.append(...groups.filter((group) => group.querySelector(".failed")));
  operate(svg, groups, onCommand);
  return svg;
}

function operate(svg, groups, onCommand) {
  let at = -1;
  const mark = (index) => {
    groups[at]?.classList.remove("marked");
    at = Math.max(0, Math.min(groups.length - 1, index));
    groups[at].classList.add("marked");
    onCommand(groups[at].command);
  };
  groups.forEach((group, index) => (group.onclick = () => mark(index)));
  svg.onkeydown = (event) => {
    const index = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: Infinity, Enter: at }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    mark(index);
  };
}

function latencyPlot(bins, times, onCommand) {
  const least = Math.min(...bins.map((bin) => Math.min(bin.mean, bin.failure?.latency ?? Infinity)));
  const most = Math.max(...bins.map((bin) => bin.slowest.latency));
  const low = Math.floor(Math.log10(Math.max(1e-6, least)));
  const high = Math.max(low + 1, Math.ceil(Math.log10(most)));
  const levels = Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  const height = (value) => (Math.log10(Math.max(value, 10 ** low)) - low) / (high - low);
  const means = shape("g", { class: "mean" });
  const svg = plot(bins, times, levels, height, duration, onCommand, (bin, x, y) => {
    const cx = x((bin.from + bin.to) / 2);
    const dot = (command, kind) => [shape("circle", { cx, cy: y(command.latency), r: 3, class: kind }), command];
    means.append(shape("circle", { cx, cy: y(bin.mean), r: 1.5 }));
    const dots = bin.slowest.key === bin.failure?.key ? [] : [dot(bin.slowest, "worst")];
    return bin.failure ? [...dots, dot(bin.failure, "failed")] : dots;
  });
  svg.prepend(means);
  return svg;
}

function throughputPlot(bins, times, onCommand) {
  const levels = ticks(Math.max(1, ...bins.map((bin) => bin.rate)), 4);
  return plot(bins, times, levels, (value) => value / levels.at(-1), rate, onCommand, (bin, x, y) => {
    const width = Math.max(1.5, x(bin.to) - x(bin.from));
    const bar = shape("rect", { x: x(bin.from), y: y(bin.rate), width, height: y(0) - y(bin.rate) });
    return [[bar, bin.slowest]];
  });
}

// Returns the two plots. Time counts from `origin`, and a click passes a command to `onCommand`.
function plots(series, origin, onCommand) {
  const bins = series.bins.map((counted) => {
    const from = Math.max(0, series.start - origin) + counted.index * series.width;
    const bin = { ...counted, from, to: from + series.width, rate: counted.octets / series.width };
    bin.words = `${bin.count} answered, ${bin.failed} failed, ${rate(bin.rate)}, mean ${duration(bin.mean)}`;
    return bin;
  });
  const times = ticks(bins.at(-1).to, 6);
  return [latencyPlot(bins, times, onCommand), throughputPlot(bins, times, onCommand)];
}
