// <time-chart>: lines over time, drawn by uPlot, under a legend that gives the values.
import { clock } from "../format.js";
import { html, render } from "../lit.js";

const HEIGHT = 170;
const AXIS_FONT = "11px Inter, system-ui, sans-serif";
const colourOf = (element) => getComputedStyle(element).color;

class TimeChart extends HTMLElement {
  #chart; // { lines: [{ label, colour, dashed, now, times, values }], format, axisFormat, steps, spanS }
  #plot;
  #plottedLabels;
  #resizes = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
  #darkness = matchMedia("(prefers-color-scheme: dark)");
  #repaint = () => this.#plot?.redraw(false);

  set chart(chart) {
    this.#chart = chart;
    if (this.isConnected) this.#update();
  }

  connectedCallback() {
    this.#update();
    this.#resizes.observe(this);
    this.#darkness.addEventListener("change", this.#repaint);
  }

  disconnectedCallback() {
    this.#resizes.disconnect();
    this.#darkness.removeEventListener("change", this.#repaint);
    this.#plot.destroy();
    this.#plot = this.#plottedLabels = undefined;
  }

  #size() {
    return { width: this.querySelector(".plot").clientWidth, height: HEIGHT };
  }

  #drawLegend() {
    const { lines, format } = this.#chart;
    const index = this.#plot?.cursor.idx;
    const pointed = Number.isInteger(index) && this.#plot.data.length === lines.length + 1;
    const entry = ({ label, colour, dashed, now }, row) =>
      html`<li>
        <i class="series-${colour} ${dashed ? "dashed" : ""}"></i>${label}
        <strong>${format(pointed ? this.#plot.data[row + 1][index] : now)}</strong>
      </li>`;
    const time = pointed ? html`<li>at ${clock(this.#plot.data[0][index] * 1000)}</li>` : "";
    render(
      html`<ul class="legend">
          ${lines.map(entry)}${time}
        </ul>
        <div class="plot" aria-hidden="true"></div>`,
      this,
    );
  }

  #update() {
    this.#drawLegend();
    const { lines } = this.#chart;
    const data = uPlot.join(lines.map(({ times, values }) => [times, values]));
    const labels = lines.map((line) => line.label).join();
    if (labels === this.#plottedLabels) return this.#plot.setData(data);
    this.#plot?.destroy();
    this.#plot = new uPlot(this.#options(), data, this.querySelector(".plot"));
    this.#plottedLabels = labels;
  }

  #options() {
    const { lines, axisFormat, steps } = this.#chart;
    const lineColour = (row) => colourOf(this.querySelectorAll(".legend i")[row]);
    const axis = { font: AXIS_FONT, stroke: () => colourOf(this), ticks: { show: false } };
    const grid = { width: 1, stroke: () => getComputedStyle(this.querySelector(".plot")).borderTopColor };
    return {
      ...this.#size(),
      padding: [8, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      hooks: { setCursor: [() => this.#drawLegend()] },
      scales: {
        // The broker's clock sets the right edge, since the browser's may differ.
        x: {
          range: (plot) =>
            ((end) => [end - this.#chart.spanS, end])(plot.data[0].at(-1) ?? Date.now() / 1000),
        },
        y: { range: (_plot, _lowest, highest) => [0, Math.max((highest ?? 0) * 1.1, 1)] },
      },
      axes: [
        {
          ...axis,
          size: 26,
          space: 90,
          grid: { show: false },
          values: (_plot, ticks) => ticks.map((s) => clock(s * 1000)),
        },
        { ...axis, size: 52, space: 24, grid, incrs: steps, values: (_plot, ticks) => ticks.map(axisFormat) },
      ],
      series: [
        {},
        ...lines.map((line, row) => ({
          width: 1.75,
          dash: line.dashed ? [5 * devicePixelRatio, 5 * devicePixelRatio] : undefined,
          points: { show: false },
          stroke: () => lineColour(row),
        })),
      ],
    };
  }
}

customElements.define("time-chart", TimeChart);
