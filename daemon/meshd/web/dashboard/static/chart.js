// A Chart.js chart that follows its data and the page's colours.

import { Component } from "./vendor/preact.js";
import { html } from "./live.js";

export function colour(name) {
  // A variable holds both themes' colours, so an element has to resolve it.
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

// `build` gives the datasets, labels and options of a bar chart.
export class BarChart extends Component {
  componentDidMount() {
    this.componentDidUpdate();
    addEventListener("theme", this.redraw);
  }

  componentWillUnmount() {
    removeEventListener("theme", this.redraw);
    this.chart.destroy();
  }

  redraw = () => {
    this.chart.destroy();
    this.chart = null;
    this.componentDidUpdate();
  };

  componentDidUpdate() {
    Object.assign(Chart.defaults, { color: colour("muted"), borderColor: colour("line") });
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    const { options, ...data } = this.props.build();
    const legend = { position: "bottom", align: "start", onClick: null, labels: { boxWidth: 12, boxHeight: 12 } };
    const every = { animation: false, maintainAspectRatio: false, ...options, plugins: { legend, ...options.plugins } };
    if (!this.chart) return void (this.chart = new Chart(this.canvas, { type: "bar", data, options: every }));
    Object.assign(this.chart, { data, options: every }).update();
  }

  render({ height, label }) {
    return html`<div class="chart" style=${{ height: `${height}px` }}>
      <canvas ref=${(canvas) => void (this.canvas = canvas)} role="img" aria-label=${label} />
    </div>`;
  }
}
