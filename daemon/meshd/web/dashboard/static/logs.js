// A job's output as it is written.

import { api, html, Poller } from "./live.js";
import { link } from "./parts.js";

const MAX_LINES = 1000;
const MAX_LINE_LENGTH = 2000;
// Colours and cursor movements, which only a terminal can show.
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export class Logs extends Poller {
  state = { lines: [] };
  serial = 0;
  following = true;

  async step() {
    const { job, item, latest } = this.props;
    const page = await api(link(`jobs/${job}/logs`, { item, cursor: this.cursor, latest: latest ? 1 : null }).slice(2));
    const lines = [...this.state.lines];
    for (const entry of page.entries) {
      for (const stream of ["stdout", "stderr"]) this.add(lines, entry, stream);
      if (entry.error) lines.push({ key: this.serial++, index: entry.index, stream: "error", text: `attempt ${entry.attempt} on ${entry.member}: ${entry.error}` });
    }
    // A job that prints faster than this reads is followed from its latest result.
    this.cursor = page.more && latest ? null : page.cursor;
    this.setState({ lines: lines.slice(-MAX_LINES), cut: this.state.cut || lines.length > MAX_LINES, final: page.final, loaded: true, error: null });
    return page.final ? null : page.more && !latest ? 0.2 : page.period;
  }

  add(lines, entry, stream) {
    if (!entry[stream]) return;
    const [source, pieces] = [`${entry.run} ${entry.index} ${stream}`, entry[stream].replace(ESCAPES, "").split("\n")];
    const unfinished = lines.findLastIndex((line) => line.open === source);
    if (unfinished >= 0) pieces[0] = lines.splice(unfinished, 1)[0].text + pieces[0];
    pieces.forEach((piece, at) => {
      const open = at === pieces.length - 1 ? source : null;
      // A progress bar writes over its own line.
      const text = piece.slice(piece.replace(/\r+$/, "").lastIndexOf("\r") + 1).slice(0, MAX_LINE_LENGTH);
      if (text || !open) lines.push({ key: this.serial++, index: entry.index, stream, text, open });
    });
  }

  componentDidUpdate() {
    if (this.box && this.following) this.box.scrollTop = this.box.scrollHeight;
  }

  onScroll = ({ target }) => (this.following = target.scrollTop + target.clientHeight > target.scrollHeight - 20);

  render({ job, item, latest }, { lines, cut, final, loaded, error }) {
    if (error && !error.passing) return html`<p class="empty" role="alert">${error.message}</p>`;
    if (!lines.length) return html`<p class="empty">${!loaded ? "Loading…" : final ? "It printed nothing." : "Nothing printed yet."}</p>`;
    return html`<div class="card log" role="log" aria-live="off" aria-label="Output" tabindex="0" ref=${(box) => void (this.box = box)} onScroll=${this.onScroll}>
        ${lines.map((line) => html`<div key=${line.key} class=${line.stream}>${item == null && html`<span class="index">${line.index}</span>`}<span>${line.text}</span></div>`)}
      </div>
      ${(cut || latest) && html`<p class="muted small">This is only the latest. <code>meshd logs ${job} ${item}</code> prints all of it.</p>`}`;
  }
}
