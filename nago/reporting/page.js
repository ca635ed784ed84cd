for (const plot of document.querySelectorAll(".plot")) {
  const { data, layout } = JSON.parse(plot.dataset.figure);
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "autoScale2d"]];
  Plotly.newPlot(plot, data, layout, { responsive: true, typesetMath: false, displaylogo: false, modeBarButtons });
}
