// Draws the data that page.cpp embeds. Text from the trace reaches the document only through
// textContent, so a label is never markup.
"use strict";
(() => {
  const byId = (id) => document.getElementById(id);
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const data = JSON.parse(byId("data").textContent);
  const { samples } = data;
  const toBlock = ([from, to, offset, bytes, label, stream, captured, address]) => ({
    from, to, offset, bytes, captured, address,
    label: data.texts[label], stream: data.texts[stream], colour: colourOf(bytes),
  });
  const blocks = data.blocks.map(toBlock);
  const largest = data.largest.map(toBlock);
  const peakReserved = samples.reserved.reduce((a, b) => Math.max(a, b), 0);
  const simulated = data.simulatedReserved ? " (simulated)" : "";
  const whole = { x: [0, Math.max(data.calls, 1)], y: [0, Math.max(data.extent, 1)] };
  const view = { ...whole };
  const margin = { left: 78, right: 12, top: 18, bottom: 24 };
  const style = getComputedStyle(document.body);
  const paint = (name) => style.getPropertyValue(`--${name}`).trim();

  // Words and numbers

  const count = (n) => n.toLocaleString("en-US");
  const fixed = (n, digits) =>
    n.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
  const mebibytes = (bytes) => `${fixed(bytes / 2 ** 20, bytes < 2 ** 20 ? 3 : 1)} MiB`;

  /** With `step`, shows just enough digits to tell ticks that far apart from each other. */
  function size(bytes, step) {
    const power = clamp(Math.floor(Math.log2(bytes || 1) / 10), 0, 4);
    const unit = 1024 ** power;
    const digits = step ? Math.max(0, Math.ceil(Math.log10(unit / step))) + (step < unit) : 1;
    const value = (bytes / unit).toLocaleString("en-US", { maximumFractionDigits: digits });
    return `${value} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  }

  const sampleAt = (call) => clamp(Math.floor(call / samples.step), 0, samples.high.length - 1);

  function timeAt(call) {
    const microseconds = samples.time[sampleAt(call)];
    if (microseconds === undefined) return "";
    if (microseconds < 1000) return ` · ${microseconds} µs`;
    const seconds = microseconds / 1e6;
    return ` · ${seconds < 1 ? `${fixed(seconds * 1e3, 2)} ms` : `${fixed(seconds, 3)} s`}`;
  }

  function colourOf(bytes) {
    const t = clamp((Math.log2(bytes) - 10) / 20, 0, 1);
    return `hsl(${Math.round(45 + 195 * t)} 62% ${Math.round(52 - 10 * t)}%)`;
  }

  function append(parent, tag, text = "", className = "") {
    return parent.appendChild(
      Object.assign(document.createElement(tag), { textContent: text, className }));
  }

  // Charts

  /** A canvas with calls across and bytes upwards. */
  class Chart {
    constructor(id, yRange, drawContent) {
      Object.assign(this, { canvas: byId(id), yRange, drawContent });
    }
    get width() { return this.canvas.clientWidth - margin.left - margin.right; }
    get height() { return this.canvas.clientHeight - margin.top - margin.bottom; }

    /** The call and the byte under the pointer, held inside the plot. */
    locate({ clientX, clientY }) {
      const box = this.canvas.getBoundingClientRect();
      const mix = ([low, high], t) => low + (high - low) * clamp(t, 0, 1);
      return {
        call: mix(view.x, (clientX - box.left - margin.left) / this.width),
        byte: mix(this.yRange(), 1 - (clientY - box.top - margin.top) / this.height),
      };
    }

    draw() {
      const { canvas, width, height } = this;
      canvas.width = canvas.clientWidth * devicePixelRatio;
      canvas.height = canvas.clientHeight * devicePixelRatio;
      const g = canvas.getContext("2d");
      g.scale(devicePixelRatio, devicePixelRatio);
      g.translate(margin.left, margin.top);
      g.font = `11px ${style.fontFamily}`;
      const [x0, x1] = view.x;
      const [y0, y1] = this.yRange();
      const x = (call) => ((call - x0) / (x1 - x0)) * width;
      const y = (byte) => (1 - (byte - y0) / (y1 - y0)) * height;

      const yStep = Math.max(1, 2 ** Math.ceil(Math.log2(((y1 - y0) * 30) / height)));
      g.textAlign = "right";
      for (let byte = Math.ceil(y0 / yStep) * yStep, n = 0; byte <= y1 && n < 20; n++) {
        g.fillStyle = paint("line");
        g.fillRect(0, Math.round(y(byte)), width, 1);
        g.fillStyle = paint("muted");
        g.fillText(size(byte, yStep), -8, y(byte) + 4, margin.left - 8);
        byte += yStep;
      }
      const least = Math.max(1, ((x1 - x0) * 130) / Math.max(width, 130));
      const decade = 10 ** Math.floor(Math.log10(least));
      const xStep = decade * [1, 2, 5, 10].find((factor) => factor * decade >= least);
      g.textAlign = "center";
      for (let call = Math.ceil(x0 / xStep) * xStep; x(call) < width - 40; call += xStep) {
        g.fillRect(Math.round(x(call)), height, 1, 4);
        g.fillText((call ? count(call) : "call 0") + timeAt(call), x(call), height + 17);
      }

      const peak = x(data.peakCall + 0.5);
      if (data.peakBytes && peak >= 0 && peak <= width) {
        for (let dash = -3; dash < height; dash += 7) g.fillRect(peak - 0.5, dash, 1, 3);
        g.fillStyle = paint("ink");
        g.fillText(`peak ${mebibytes(data.peakBytes)}`, clamp(peak, 50, width - 50), -7);
      }

      g.beginPath();
      g.rect(0, 0, width, height);
      g.clip();
      this.drawContent(g, x, y, width);
    }
  }

  function drawBytes(g, x, y, width) {
    const first = sampleAt(view.x[0]);
    const last = sampleAt(view.x[1]);
    const group = Math.max(1, Math.floor((last - first) / width));
    const area = (values, pick, fill, stroke) => {
      g.beginPath();
      g.moveTo(-2, y(0) + 2);
      for (let i = Math.max(first, 0); i <= last; i += group) {
        const top = y(pick(...values.slice(i, i + group)));
        g.lineTo(x(i * samples.step), top);
        g.lineTo(x((i + group) * samples.step) + (i + group > last ? 2 : 0), top);
      }
      g.lineTo(width + 2, y(0) + 2);
      g.fillStyle = fill;
      g.fill();
      if (!stroke) return;
      g.strokeStyle = stroke;
      g.lineJoin = "round";
      g.stroke();
    };
    area(samples.reserved, Math.max, "#f0a0301f", paint("reserved"));
    area(samples.high, Math.max, "#7fa6e6", paint("live"));
    area(samples.low, Math.min, "#c5d8f6");
  }

  /** Grey cells stand for the blocks that are too many to draw one by one. */
  const shade = data.shade && (({ rows, cells }) => {
    const image = new ImageData(cells.length / rows, rows);
    for (let i = 0; i < cells.length; i++) {
      const pixel = (rows - 1 - (i % rows)) * image.width + Math.floor(i / rows);
      image.data.set([130, 143, 162, cells[i] * 22], pixel * 4);
    }
    const canvas = Object.assign(document.createElement("canvas"),
                                 { width: image.width, height: rows });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  })(data.shade);

  let marked = null;

  function drawMap(g, x, y) {
    if (shade) {
      g.imageSmoothingEnabled = false;
      g.drawImage(shade, x(0), y(data.extent), x(data.calls) - x(0), y(0) - y(data.extent));
    }
    const box = (b) => {
      const left = x(Math.max(b.from, view.x[0]));
      const top = y(Math.min(b.offset + b.bytes, view.y[1]));
      const right = x(Math.min(b.to, view.x[1]));
      return [left, top, right - left, y(Math.max(b.offset, view.y[0])) - top];
    };
    for (const b of blocks) {
      const [left, top, width, height] = box(b);
      if (width <= 0 || height <= 0) continue;
      g.fillStyle = b.colour;
      g.fillRect(left, top, width > 4 ? width - 0.5 : Math.max(width, height > 3 ? 1 : 0.3),
                 height > 3 ? height - 0.6 : height);
    }
    if (marked && box(marked).slice(2).every((length) => length > 0)) {
      g.strokeStyle = "#e11d48";
      g.lineWidth = 2;
      g.strokeRect(...box(marked));
    }
  }

  const ceiling = Math.max(peakReserved, data.peakBytes, 1) * 1.04;
  const bytesChart = new Chart("bytes", () => [0, ceiling], drawBytes);
  const mapChart = new Chart("map", () => view.y, drawMap);

  function redraw() {
    bytesChart.draw();
    mapChart.draw();
    byId("range").textContent =
      `Calls ${count(Math.floor(view.x[0]))} to ${count(Math.ceil(view.x[1]))}`;
    byId("reset").disabled = ["x", "y"].every((axis) => `${view[axis]}` === `${whole[axis]}`);
  }

  // Hover and zoom

  function mark(block) {
    if (block === marked) return;
    marked = block;
    mapChart.draw();
  }

  function describeCall({ call }) {
    if (!data.calls) return "";
    const i = sampleAt(call);
    const from = i * samples.step;
    const to = Math.min(from + samples.step, data.calls) - 1;
    const live = [...new Set([size(samples.low[i]), size(samples.high[i])])].join(" to ");
    return `${from === to ? "Call" : `Calls ${count(from)} to`} ${count(to)}${timeAt(call)}\n` +
      `Live ${live}\nReserved${simulated} ${size(samples.reserved[i])}`;
  }

  function describeBlock({ call, byte }) {
    // A block thinner than a pixel can be hit from a pixel away, unless another is hit exactly.
    const within = (dx, dy) => blocks.find((b) =>
      b.from - dx <= call && call < b.to + dx &&
      b.offset - dy <= byte && byte < b.offset + b.bytes + dy);
    const b = within(0, 0) ?? within((view.x[1] - view.x[0]) / mapChart.width,
                                     (view.y[1] - view.y[0]) / mapChart.height);
    mark(b ?? null);
    if (!b) return "";
    return [
      `${size(b.bytes)} (${count(b.bytes)} bytes)`,
      b.label,
      data.simulatedMap ? `Simulated offset ${count(b.offset)}` : `Address 0x${b.address}`,
      `Stream ${b.stream}${b.captured ? ", under capture" : ""}`,
      `Allocated by call ${count(b.from)}, ` +
        (b.to < data.calls ? `freed by call ${count(b.to)}` : "never freed"),
    ].filter(Boolean).join("\n");
  }

  function showTooltip(text, { clientX, clientY } = {}) {
    const tip = Object.assign(byId("tooltip"), { textContent: text, hidden: !text });
    if (!text) return;
    const beside = (at, length, room) => (at + length + 32 < room ? at + 14 : at - length - 14);
    tip.style.left = `${Math.max(0, beside(clientX, tip.offsetWidth, innerWidth))}px`;
    tip.style.top = `${Math.max(0, beside(clientY, tip.offsetHeight, innerHeight))}px`;
  }

  function setRange(axis, a, b) {
    const limit = whole[axis][1];
    const span = Math.min(Math.max(Math.abs(b - a), axis === "x" ? 4 : 256), limit);
    const low = clamp(Math.min(a, b), 0, limit - span);
    view[axis] = [low, low + span];
  }

  function reset() {
    Object.assign(view, whole);
    redraw();
  }

  let drag = null;
  const dragged = (event) => ({
    x: Math.abs(event.clientX - drag.start.clientX) > 4,
    y: Math.abs(event.clientY - drag.start.clientY) > 12 && drag.chart === mapChart,
  });

  for (const [chart, describe] of [[bytesChart, describeCall], [mapChart, describeBlock]]) {
    const on = (type, handle) => chart.canvas.addEventListener(type, handle, { passive: false });
    on("pointermove", (event) => showTooltip(drag ? "" : describe(chart.locate(event)), event));
    on("pointerleave", () => {
      showTooltip("");
      mark(null);
    });
    on("pointerdown", (start) => {
      if (start.button === 0) drag = { chart, start };
    });
    on("dblclick", reset);
    on("wheel", (event) => {
      event.preventDefault();
      const [low, high] = view.x;
      if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        const shift = ((event.deltaX || event.deltaY) / chart.width) * (high - low);
        setRange("x", low + shift, high + shift);
      } else {
        const { call } = chart.locate(event);
        const factor = Math.max(Math.exp(event.deltaY / 400), 4 / (high - low));
        setRange("x", call - (call - low) * factor, call + (high - call) * factor);
      }
      showTooltip("");
      redraw();
    });
  }

  addEventListener("pointermove", (event) => {
    if (!drag) return;
    const moved = dragged(event);
    const box = drag.chart.canvas.getBoundingClientRect();
    const [left, right] = moved.x ? [drag.start.clientX, event.clientX]
                                  : [box.left + margin.left, box.right - margin.right];
    const [top, bottom] = moved.y ? [drag.start.clientY, event.clientY]
                                  : [box.top + margin.top, box.bottom - margin.bottom];
    byId("selection").hidden = !moved.x && !moved.y;
    Object.assign(byId("selection").style, {
      left: `${Math.min(left, right)}px`, width: `${Math.abs(right - left)}px`,
      top: `${Math.min(top, bottom)}px`, height: `${Math.abs(bottom - top)}px`,
    });
  });

  function endDrag(event) {
    if (drag && event.type === "pointerup") {
      const moved = dragged(event);
      const [a, b] = [drag.start, event].map((point) => drag.chart.locate(point));
      if (moved.x) setRange("x", a.call, b.call);
      if (moved.y) setRange("y", a.byte, b.byte);
      redraw();
    }
    drag = null;
    byId("selection").hidden = true;
  }
  addEventListener("pointerup", endDrag);
  addEventListener("pointercancel", endDrag);
  addEventListener("resize", redraw);
  byId("reset").addEventListener("click", reset);

  // The text around the charts

  document.title = `${data.title} · holdfast-trace`;
  byId("title").textContent = data.title;
  for (const [name, value] of [
    ["Peak live", mebibytes(data.peakBytes)],
    [`Peak reserved${simulated}`, mebibytes(peakReserved)],
    ["Allocations", count(data.allocations)],
    ...(data.failures ? [["Failed allocations", count(data.failures)]] : []),
    ["Streams", count(data.streams)],
  ]) {
    const figure = append(byId("figures"), "div");
    append(figure, "dt", name);
    append(figure, "dd", value);
  }
  for (const note of data.notes) append(byId("notes"), "li", note);
  byId("reserved-key").textContent += simulated;
  if (data.simulatedMap) byId("map-title").textContent += " (simulated)";
  byId("caption").textContent = [
    data.simulatedReserved &&
      `The trace records no ${data.simulatedMap ? "addresses or " : ""}reserved bytes. ` +
      "The simulation places its blocks in one range with holdfast's fit, ignoring streams.",
    !data.simulatedMap && "Unused stretches of addresses over 2 MiB are squeezed out.",
    shade && `The ${count(blocks.length)} blocks with the greatest size × lifetime are in ` +
      "colour; grey shows how full the rest of the map is.",
  ].filter(Boolean).join(" ");

  byId("listed").textContent = `${largest.length} of ${count(data.liveAtPeak)}`;
  for (const b of largest) {
    const row = append(byId("largest"), "tr");
    append(row, "td", size(b.bytes), "number");
    const share = append(row, "td");
    Object.assign(append(share, "span", "", "bar").style,
                  { width: `${(120 * b.bytes) / largest[0].bytes}px`, background: b.colour });
    share.append(`${fixed((100 * b.bytes) / data.peakBytes, 1)}%`);
    append(row, "td", b.label || "–", "label");
    append(row, "td", b.stream);
    append(row, "td", count(b.from), "number");
    append(row, "td", b.to < data.calls ? count(b.to) : "never", "number");
    row.addEventListener("pointerenter", () => mark(b));
    row.addEventListener("pointerleave", () => mark(null));
  }
  redraw();
})();
