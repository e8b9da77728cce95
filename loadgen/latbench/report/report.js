// Draws the charts that charts.py describes. Text enters the page only as text nodes.
(() => {
  const RED = "#c62f35", GREEN = "#1d8a50";
  const number = (value) => (value >= 100 ? d3.format(",.0f") : d3.format(".3~r"))(value);
  const clock = (s) => `${Math.floor(s / 60)}:${String(Math.round(s % 60)).padStart(2, "0")}`;
  const SCALES = {
    linear: { at: (x) => x, show: number, axis: { zero: true, nice: true } },
    // Each further nine gets the same width, which opens up the tail.
    percentile: {
      at: (x) => -Math.log10(1 - x / 100),
      show: (x) => `p${x}`,
      axis: { tickFormat: (x) => `p${+(100 - 100 / 10 ** x).toFixed(1)}`, insetRight: 16 },
    },
    seconds: { at: (x) => new Date(x * 1000), show: clock, axis: { type: "utc", tickFormat: (x) => clock(x / 1000) } },
    date: { at: (x) => new Date(x * 1000), show: (x) => d3.utcFormat("%Y-%m-%d")(x * 1000), axis: { type: "utc", insetRight: 8 } },
  };
  const colourOf = (series) => series.css;

  function yAxis(chart, values) {
    const [least, most] = d3.extent(values);
    const axis = { label: chart.y, grid: true, tickSize: 0, tickFormat: number, labelArrow: false };
    if (chart.y.endsWith("ms") && least > 0 && most > 25 * least) {
      const steps = most > 1000 * least ? [1] : [1, 3];
      const ticks = d3.cross(d3.range(-3, 9), steps, (power, step) => step * 10 ** power);
      const domain = [least / 1.3, most * 1.3];
      return { ...axis, type: "log", domain, ticks: ticks.filter((y) => y >= domain[0] && y <= domain[1]), label: `${chart.y} (log scale)` };
    }
    if (chart.y === "In use, %") return { ...axis, domain: [0, 100], ticks: [0, 25, 50, 75, 100] };
    const domain = chart.scale === "date" ? [least * 0.92, most * 1.08 || 1] : [0, most * 1.08 || 1];
    return { ...axis, domain, ticks: d3.ticks(...domain, chart.y === "Ready pods" ? Math.min(4, most) : 4) };
  }

  function spanMarks(chart, at, width) {
    const spans = chart.spans ?? [], x = (span) => at(span[0]);
    const top = { frameAnchor: "top", dy: -13, fontSize: 10.5 };
    if (chart.scale === "date") {
      const numbers = spans.length <= 20 ? spans : [];
      return [
        Plot.ruleX(spans, { x, strokeDasharray: "3 3", strokeOpacity: 0.6 }),
        Plot.text(numbers, { x, text: (span) => parseInt(span[2]), ...top, fontWeight: 600 }),
      ];
    }
    const named = spans.filter(([from, to, name]) => ((to - from) / spans.at(-1)[1]) * (width - 60) > name.length * 5.5);
    return [
      Plot.rect(spans, { x1: x, x2: (span) => at(span[1]), fillOpacity: 0.07 }),
      Plot.text(named, { x: ([from, to]) => at((from + to) / 2), text: "2", ...top }),
    ];
  }

  function plot(chart, shown, width) {
    const { at, show, axis } = SCALES[chart.scale];
    const points = shown.flatMap((series) => series.points.map(([x, y, low, high]) => ({ ...series, x, y, low, high })));
    const dots = shown.flatMap((series) => (series.dots ?? []).map(([x, y, look, about]) => ({ ...series, x, y, look, about })));
    const limits = chart.limits ?? [], across = limits.filter(([x]) => x === null), pins = limits.filter(([x]) => x !== null);
    const band = chart.band ? [chart.band] : [], end = at(d3.max(points, (point) => point.x));
    const values = [...points, ...dots].flatMap(({ y, low, high }) => (low && high ? [low, high] : [y]));
    const place = { x: (d) => at(d.x), y: (d) => d.y ?? NaN }, looking = (...looks) => dots.filter((dot) => looks.includes(dot.look));
    const alone = points.filter((point, i) => [i - 1, i + 1].every((j) => points[j]?.name !== point.name || points[j].y === null));
    const label = { text: ([, y]) => `limit ${number(y)} ms`, y: "1", fill: RED, stroke: "white", strokeWidth: 4, dy: -9 };
    const tip = (d) => [
      d.about ? `${d.name}, ${d.about}` : d.name,
      `${chart.x}: ${show(d.x)}`,
      `${chart.y}: ${number(d.y)}` + (d.low && d.high ? ` (${number(d.low)} to ${number(d.high)})` : ""),
      ...(chart.spans ?? []).filter(([from, to]) => d.x > from - 1 && d.x < to + 1).slice(0, 1).map((span) => span[2]),
    ].join("\n");
    const xs = [...points.map((point) => point.x), ...pins.map(([x]) => x)];
    const ticks = chart.scale === "percentile" ? [50, 90, 95, 99, 99.9].filter((p) => p <= d3.max(xs)).map(at) : undefined;
    return Plot.plot({
      width, height: chart.spans ? 200 : 260, marginLeft: 48, marginRight: 10,
      marginTop: chart.spans ? 34 : 26, marginBottom: chart.spans ? 34 : 38,
      ariaLabel: `${chart.title}: ${chart.y} by ${chart.x}`,
      x: { label: chart.spans ? null : chart.x, labelAnchor: "center", labelArrow: false, tickSize: 3, tickSpacing: 85, ticks, ...axis },
      y: yAxis(chart, [...values, ...limits.map(([, y]) => y), ...(chart.band ?? []).slice(1)]),
      color: { type: "identity" },
      marks: [
        spanMarks(chart, at, width),
        Plot.rect(band, { x1: (b) => at(b[0]), x2: () => end, y1: "1", y2: "3", fill: GREEN, fillOpacity: 0.15 }),
        Plot.ruleY(band, { x1: (b) => at(b[0]), x2: () => end, y: "2", stroke: GREEN }),
        Plot.areaY(points.filter((d) => d.low && d.high), { x: place.x, y1: "low", y2: "high", z: "name", fill: colourOf, fillOpacity: 0.14 }),
        Plot.ruleY(across, { y: "1", stroke: RED, strokeDasharray: "5 4" }),
        Plot.line(points, { ...place, z: "name", stroke: colourOf, strokeWidth: points.length > 120 ? 1.2 : 1.9 }),
        Plot.dot(alone, { ...place, fill: colourOf, r: 2 }),
        Plot.dot(looking("capacity"), { ...place, stroke: colourOf, r: dots.length > 80 ? 5.5 : 8 }),
        Plot.dot(looking("passed", "capacity", "failed"), { ...place, r: dots.length > 80 ? 2 : 3.5, stroke: colourOf, fill: (d) => (d.look === "failed" ? "white" : d.css) }),
        Plot.dot(looking("invalid"), { ...place, stroke: colourOf, symbol: "times", r: 4.5 }),
        Plot.dot(looking("alarm"), { ...place, fill: RED, r: 3 }),
        Plot.dot(pins, { x: (pin) => at(pin[0]), y: "1", symbol: "diamond", fill: RED, r: 4 }),
        Plot.text(across, { ...label, frameAnchor: chart.x.startsWith("Cost") ? "right" : "left", dx: 4 }),
        Plot.text(pins, { ...label, x: (pin) => at(pin[0]), dy: -14 }),
        Plot.tip([...dots, ...points].filter((d) => d.y !== null), Plot.pointer({ ...place, title: tip, lineWidth: 28 })),
      ],
    });
  }

  function legend(parent, all, hidden, redraw) {
    const unique = [...new Map(all.map((series) => [series.name, series])).values()];
    parent.append("div").attr("class", "legend").selectAll().data(unique).join("button")
      .attr("class", (series) => `key c${series.colour}`).attr("aria-pressed", true).attr("title", "Show or hide")
      .on("click", function (_, { name }) {
        const wasHidden = hidden.delete(name);
        if (!wasHidden) hidden.add(name);
        this.setAttribute("aria-pressed", wasHidden);
        redraw();
      })
      .append("span").text((series) => series.name);
  }

  // Builds a gallery's figures, and returns the function that draws them at their present width.
  function build(gallery) {
    const charts = JSON.parse(gallery.firstElementChild.textContent), hidden = new Set(), byTarget = "byTarget" in gallery.dataset;
    const all = charts.flatMap((chart) => chart.series), root = d3.select(gallery), swatch = root.append("i");
    for (const series of all) series.css = getComputedStyle(swatch.attr("class", `c${series.colour}`).node()).getPropertyValue("--c");
    swatch.remove();
    const draw = () => figures.each(function (chart) {
      this.querySelector("svg")?.remove();
      const shown = chart.series.filter((series) => !hidden.has(series.name));
      if (shown.length) this.append(plot(chart, shown, this.clientWidth));
    });
    if (byTarget && new Set(all.map((series) => series.name)).size > 1) legend(root, all, hidden, draw);
    const figures = root.selectAll().data(charts).join("figure");
    figures.append("figcaption").text((chart) => chart.title).each(function (chart) {
      if (chart.scale === "seconds") legend(d3.select(this), chart.series, hidden, draw);
    });
    return draw;
  }

  function refresh() {
    for (const gallery of document.querySelectorAll(".gallery")) {
      if (!gallery.clientWidth || gallery.clientWidth === gallery.drawnAt) continue;
      gallery.drawnAt = gallery.clientWidth;
      (gallery.draw ??= build(gallery))();
    }
  }

  for (const select of document.querySelectorAll("select")) {
    select.addEventListener("change", () => {
      select.closest("section").querySelectorAll(".view").forEach((view, i) => (view.hidden = i !== select.selectedIndex));
      refresh();
    });
  }
  addEventListener("resize", refresh);
  refresh();
})();
