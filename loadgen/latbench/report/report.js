// Draws the charts that charts.py describes. Text enters the page only as text nodes.
(() => {
  const RED = "var(--red)";
  const GREEN = "var(--green)";
  const BACKGROUND = "var(--card)";
  // By the section's id. report.css sets how many charts stand in a row on paper.
  const PRINT_WIDTHS = { tuning: 700, percentiles: 250, others: 360 };

  const formatNumber = (value) => d3.format(value >= 100 ? ",.0f" : ".3~r")(value);
  const formatClock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.round(seconds % 60)).padStart(2, "0")}`;
  const toDate = (seconds) => new Date(seconds * 1000);

  // For each scale of x: where a value is placed, how a tooltip writes it, and the options of the axis.
  const X_SCALES = {
    linear: { position: (x) => x, format: formatNumber, axis: { zero: true, nice: true } },
    // p90, p99 and p99.9 are equally far apart, which gives the tail room.
    percentile: {
      position: (x) => -Math.log10(1 - x / 100),
      format: (x) => `p${x}`,
      axis: { tickFormat: (x) => `p${Number((100 - 100 / 10 ** x).toFixed(1))}`, insetRight: 16 },
    },
    seconds: { position: toDate, format: formatClock, axis: { type: "utc", tickFormat: (x) => formatClock(x / 1000) } },
    date: { position: toDate, format: (x) => d3.utcFormat("%Y-%m-%d")(toDate(x)), axis: { type: "utc", insetRight: 8 } },
  };

  // The shown series of a chart, with its tuples turned into named fields.
  function unpack(chart, shown) {
    const points = shown.flatMap(({ name, color, points, note }) => points.map(([x, y, low, high]) => ({ name, color, x, y, low, high, note })));
    const dots = shown.flatMap(({ name, color, dots = [] }) => dots.map(([x, y, style, note]) => ({ name, color, x, y, style, note })));
    const limits = (chart.limits ?? []).map(([x, y]) => ({ x, y }));
    const spans = (chart.spans ?? []).map(([from, to, name]) => ({ from, to, name }));
    const bands = (chart.band ? [chart.band] : []).map(([from, low, centre, high]) => ({ from, low, centre, high }));
    return { points, dots, limits, spans, bands };
  }

  const hasInterval = (point) => point.low && point.high;

  function xAxis(chart, { points, limits }, width) {
    const scale = X_SCALES[chart.scale];
    const axis = { label: chart.spans ? null : chart.xLabel, labelAnchor: "center", labelArrow: false, tickSize: 3, tickSpacing: 85 };
    if (chart.scale === "percentile") {
      const highest = d3.max([...points, ...limits], (point) => point.x);
      const percentiles = width < 300 ? [50, 95, 99, 99.9] : [50, 90, 95, 99, 99.9];
      axis.ticks = percentiles.filter((percentile) => percentile <= highest).map(scale.position);
    }
    return { ...axis, ...scale.axis };
  }

  function yAxis(chart, { points, dots, limits, bands }) {
    const values = [...points, ...dots, ...limits].flatMap((point) => (hasInterval(point) ? [point.low, point.high] : [point.y]));
    const [min, max] = d3.extent([...values, ...bands.flatMap((band) => [band.low, band.centre, band.high])]);
    const axis = { label: chart.yLabel, grid: true, tickSize: 0, tickFormat: formatNumber, labelArrow: false };
    if (chart.yKind === "percent") return { ...axis, domain: [0, 100], ticks: [0, 25, 50, 75, 100] };
    if (chart.yKind === "latency" && min > 0 && max > 25 * min) {
      const [bottom, top] = [min / 1.3, max * 1.3];
      const steps = max > 1000 * min ? [1] : [1, 3];
      const ticks = d3.cross(d3.range(-3, 9), steps, (power, step) => step * 10 ** power).filter((y) => y >= bottom && y <= top);
      return { ...axis, type: "log", domain: [bottom, top], ticks, label: `${chart.yLabel} (log scale)` };
    }
    // A trend shows small changes, so its axis does not start at zero.
    const domain = [chart.scale === "date" ? min * 0.92 : 0, max * 1.08 || 1];
    const tickCount = chart.yKind === "count" ? Math.min(4, max) : 4;
    return { ...axis, domain, ticks: d3.ticks(...domain, tickCount) };
  }

  // One log scale for both axes, and the line on which they are equal.
  function diagonal({ dots }) {
    const [min, max] = d3.extent(dots.flatMap((dot) => [dot.x, dot.y]));
    const domain = [min / 1.3, max * 1.3];
    const ticks = d3.scaleLog(domain, [0, 1]).ticks(4).filter((tick) => max < 4 * min || /^[125]/.test(tick.toExponential()));
    const axis = { type: "log", domain, ticks: ticks.filter((_, i) => i % Math.ceil(ticks.length / 7) === 0), tickFormat: formatNumber, zero: false, nice: false };
    return { axis, mark: Plot.line(domain.map((value) => [value, value]), { strokeDasharray: "3 3", strokeOpacity: 0.5, strokeWidth: 1 }) };
  }

  // Numbered lines for the events of a trend, or shading for the stages of a timeline.
  function spanMarks(chart, { spans }, position, width) {
    const start = (span) => position(span.from);
    const above = { frameAnchor: "top", dy: -13, fontSize: 10.5 };
    if (chart.scale === "date") {
      return [
        Plot.ruleX(spans, { x: start, strokeDasharray: "3 3", strokeOpacity: 0.6 }),
        Plot.text(spans.length <= 20 ? spans : [], { x: start, text: (_, index) => index + 1, ...above, fontWeight: 600 }),
      ];
    }
    const widthPx = (span) => ((span.to - span.from) / spans.at(-1).to) * (width - 60);
    const wideEnoughForName = spans.filter((span) => widthPx(span) > span.name.length * 5.5);
    return [
      Plot.rect(spans, { x1: start, x2: (span) => position(span.to), fillOpacity: 0.07 }),
      Plot.text(wideEnoughForName, { x: (span) => position((span.from + span.to) / 2), text: "name", ...above }),
    ];
  }

  function bandMarks({ bands, points }, position) {
    const end = position(d3.max(points, (point) => point.x));
    const extent = { x1: (band) => position(band.from), x2: () => end };
    return [
      Plot.rect(bands, { ...extent, y1: "low", y2: "high", fill: GREEN, fillOpacity: 0.15 }),
      Plot.ruleY(bands, { ...extent, y: "centre", stroke: GREEN }),
    ];
  }

  function lineMarks({ points }, place) {
    // A line does not draw a point that has no neighbour.
    const continues = (point, neighbour) => neighbour?.name === point.name && neighbour.y !== null;
    const isolated = points.filter((point, i) => !continues(point, points[i - 1]) && !continues(point, points[i + 1]));
    return [
      Plot.areaY(points.filter(hasInterval), { x: place.x, y1: "low", y2: "high", z: "name", fill: "color", fillOpacity: 0.14 }),
      Plot.line(points, { ...place, z: "name", stroke: "color", strokeWidth: points.length > 120 ? 1.2 : 1.9 }),
      Plot.dot(isolated, { ...place, fill: "color", r: 2 }),
    ];
  }

  function dotMarks({ dots }, place) {
    const withStyle = (...styles) => dots.filter((dot) => styles.includes(dot.style));
    const crowded = dots.length > 80;
    const fill = (dot) => (dot.style === "failed" ? BACKGROUND : dot.color);
    return [
      Plot.dot(withStyle("capacity"), { ...place, stroke: "color", r: crowded ? 5.5 : 8 }),
      Plot.dot(withStyle("passed", "capacity", "failed"), { ...place, stroke: "color", fill, r: crowded ? 2 : 3.5 }),
      Plot.dot(withStyle("invalid"), { ...place, stroke: "color", symbol: "times", r: 4.5 }),
      Plot.dot(withStyle("burst"), { ...place, fill: "color", fillOpacity: 0.45, r: 2.5 }),
      Plot.dot(withStyle("alarm"), { ...place, fill: RED, r: 3 }),
    ];
  }

  function limitMarks(chart, { limits }, place) {
    const lines = limits.filter((limit) => limit.x === null);
    const diamonds = limits.filter((limit) => limit.x !== null);
    const label = { text: (limit) => `limit ${formatNumber(limit.y)} ms`, y: "y", fill: RED, stroke: BACKGROUND, strokeWidth: 4 };
    return [
      Plot.ruleY(lines, { y: "y", stroke: RED, strokeDasharray: "5 4" }),
      Plot.text(lines, { ...label, frameAnchor: chart.limitLabelSide ?? "left", dx: 4, dy: -9 }),
      Plot.dot(diamonds, { ...place, symbol: "diamond", fill: RED, r: 4 }),
      Plot.text(diamonds, { ...label, x: place.x, dy: -14 }),
    ];
  }

  function tooltipMark(chart, { points, dots, spans }, place) {
    function title(point) {
      const interval = hasInterval(point) ? ` (${formatNumber(point.low)} to ${formatNumber(point.high)})` : "";
      const lines = [
        point.note ? `${point.name}, ${point.note}` : point.name,
        `${chart.xLabel}: ${X_SCALES[chart.scale].format(point.x)}`,
        `${chart.yLabel}: ${formatNumber(point.y)}${interval}`,
      ];
      const span = spans.find(({ from, to }) => point.x > from - 1 && point.x < to + 1);
      if (span) lines.push(span.name);
      return lines.join("\n");
    }
    // A dot names its stage, so it stands for the line's point under it.
    const dotted = new Set(dots.map((dot) => `${dot.name} ${dot.x}`));
    const drawn = [...dots, ...points.filter((point) => !dotted.has(`${point.name} ${point.x}`))].filter((point) => point.y !== null);
    return Plot.tip(drawn, Plot.pointer({ ...place, title, lineWidth: 28 }));
  }

  function plot(chart, shown, width) {
    const data = unpack(chart, shown);
    const { position } = X_SCALES[chart.scale];
    const place = { x: (point) => position(point.x), y: (point) => point.y ?? NaN };
    const size = chart.spans ? { height: 200, marginTop: 34, marginBottom: 34 } : { height: 260, marginTop: 26, marginBottom: 38 };
    const equal = chart.diagonal && data.dots.length ? diagonal(data) : {};
    return Plot.plot({
      ...size,
      width,
      marginLeft: 48,
      marginRight: 10,
      ariaLabel: `${chart.title}: ${chart.yLabel} by ${chart.xLabel}`,
      x: { ...xAxis(chart, data, width), ...equal.axis },
      y: { ...yAxis(chart, data), ...equal.axis, ...(equal.axis && { label: chart.yLabel }) },
      color: { type: "identity" },
      marks: [
        equal.mark,
        spanMarks(chart, data, position, width),
        bandMarks(data, position),
        lineMarks(data, place),
        dotMarks(data, place),
        limitMarks(chart, data, place),
        tooltipMark(chart, data, place),
      ],
    });
  }

  // Adds a button for each series name. A click adds the name to `hidden`, or takes it out.
  function addLegend(parent, allSeries, hidden, redraw) {
    const onePerName = [...new Map(allSeries.map((series) => [series.name, series])).values()];
    parent.append("div").attr("class", "legend").selectAll().data(onePerName).join("button")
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
    const root = d3.select(gallery);
    const charts = JSON.parse(gallery.firstElementChild.textContent);
    const allSeries = charts.flatMap((chart) => chart.series);
    for (const series of allSeries) series.color = `var(--c${series.colour})`;
    const hidden = new Set();
    function draw(printWidth) {
      figures.each(function (chart) {
        this.querySelector("svg")?.remove();
        const shown = chart.series.filter((series) => !hidden.has(series.name));
        if (shown.length) this.append(plot(chart, shown, printWidth ?? this.clientWidth));
      });
    }
    const names = new Set(allSeries.map((series) => series.name));
    if ("byTarget" in gallery.dataset && (names.size > 1 || "severalTargets" in document.body.dataset)) addLegend(root, allSeries, hidden, draw);
    const figures = root.selectAll().data(charts).join("figure");
    figures.append("figcaption").text((chart) => chart.title).each(function (chart) {
      if (chart.scale === "seconds") addLegend(d3.select(this), chart.series, hidden, draw);
    });
    return draw;
  }

  // Draws each visible gallery whose width has changed.
  function refresh() {
    if (unfolded) return;
    for (const gallery of document.querySelectorAll(".gallery")) {
      if (!gallery.clientWidth || gallery.clientWidth === gallery.drawnWidth) continue;
      gallery.drawnWidth = gallery.clientWidth;
      gallery.draw ??= build(gallery);
      gallery.draw();
    }
  }

  // Paper has no folds and no selectors. Its width is not known yet, so report.css scales the charts to fit.
  let unfolded = null;
  addEventListener("beforeprint", () => {
    unfolded ??= [...document.querySelectorAll("details:not([open])")];
    for (const details of unfolded) details.open = true;
    for (const gallery of document.querySelectorAll(".gallery")) {
      gallery.drawnWidth = null;
      gallery.draw ??= build(gallery);
      gallery.draw(PRINT_WIDTHS[gallery.closest("section").id] ?? PRINT_WIDTHS.others);
    }
  });
  addEventListener("afterprint", () => {
    for (const details of unfolded ?? []) details.open = false;
    unfolded = null;
    refresh();
  });

  for (const select of document.querySelectorAll("select")) {
    select.addEventListener("change", () => {
      const views = select.closest("section").querySelectorAll(".view");
      views.forEach((view, index) => (view.hidden = index !== select.selectedIndex));
      refresh();
    });
  }
  addEventListener("resize", refresh);
  refresh();
})();
