const REACH = 14; // A point of a front answers to a pointer within so many pixels.
const TOUCHING = 1; // Points that are no further apart answer together.
const isHandheld = matchMedia("(pointer: coarse), (max-width: 700px)").matches;

// The points that have a row and are nearest to the pointer. Plotly would prefer a smaller mark that they cover.
function nearestPoints(plot, event) {
  const { xaxis, yaxis } = plot._fullLayout;
  const box = plot.getBoundingClientRect();
  const points = plot.data.flatMap((trace, curveNumber) =>
    (trace.visible === "legendonly" ? [] : (trace.customdata ?? [])).map((row, pointNumber) => {
      const across = box.left + xaxis._offset + xaxis.l2p(trace.x[pointNumber]) - event.clientX;
      const down = box.top + yaxis._offset + yaxis.l2p(trace.y[pointNumber]) - event.clientY;
      return { curveNumber, pointNumber, row, distance: Math.hypot(across, down) };
    }),
  );
  const near = points.filter((point) => point.distance <= REACH).sort((a, b) => a.distance - b.distance);
  return near.filter((point) => point.distance <= near[0].distance + TOUCHING);
}

function markRows(points, link) {
  for (const row of document.querySelectorAll("tr.picked")) row.classList.remove("picked");
  for (const point of points) document.getElementById(point.row).classList.add("picked");
  link.href = `#${points[0].row}`;
  link.textContent = `Go to the row of trial ${points[0].row.split("-").pop()}`;
}

function linkToRows(plot) {
  const link = plot.parentNode.querySelector(".aside").appendChild(document.createElement("a"));
  let points = [];
  let isHeld = false; // After a click, the link stays while the pointer travels to it.
  const follow = (event) => {
    if (!event.isTrusted) return; // Plotly repeats a tap as a click, at the wrong place.
    points = nearestPoints(plot, event);
    if (event.type === "pointerdown") isHeld = points.length > 0;
    if (points.length) {
      Plotly.Fx.hover(plot, points.map(({ curveNumber, pointNumber }) => ({ curveNumber, pointNumber })));
      if (!isHeld || event.type === "pointerdown") markRows(points, link);
    }
  };
  // While a finger is down, Plotly drops its label. The click that follows brings it back.
  for (const name of ["pointermove", "pointerdown", "click"]) plot.addEventListener(name, follow, true);
  plot.on("plotly_beforehover", () => points.length === 0);
}

// A command breaks between its words, and not at their hyphens.
for (const command of document.querySelectorAll("code.command")) {
  const words = command.textContent.split(/([ \n])/);
  const whole = (word) => Object.assign(document.createElement("span"), { textContent: word });
  command.replaceChildren(...words.map((word) => (word.trim() ? whole(word) : word)));
  const button = command.nextElementSibling;
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(command); // Where a page may not write to the clipboard, Ctrl-C then does.
    await navigator.clipboard?.writeText(command.textContent).then(() => (button.textContent = "Copied"), () => {});
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

for (const plot of document.querySelectorAll(".plot")) {
  const { data, layout } = JSON.parse(plot.dataset.figure);
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "autoScale2d"]];
  const config = { responsive: true, typesetMath: false, displaylogo: false, modeBarButtons };
  if (isHandheld) {
    // A swipe scrolls the page.
    config.displayModeBar = layout.dragmode = false;
    layout.xaxis.fixedrange = layout.yaxis.fixedrange = true;
  } else {
    layout.modebar = { orientation: "v" };
    layout.margin.r = 36;
  }
  Plotly.newPlot(plot, data, layout, config);
  if (data.some((trace) => trace.customdata)) linkToRows(plot);
  plot.parentNode.querySelector(".aside button")?.addEventListener("click", (event) => {
    Plotly.relayout(plot, { "yaxis.autorange": true });
    event.target.previousSibling.remove();
    event.target.remove();
  });
}
