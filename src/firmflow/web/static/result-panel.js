/** Restore and Stop, the status messages, the findings and the downloads. */

import { createElement, getElement, renderChildren, setText, setValue } from "./dom.js";
import { changeSettings, revertToResult } from "./edits.js";
import { canStartRun, startRun, stopRun } from "./jobs.js";
import { describeJob, state, updateState } from "./state.js";

export function connectResultPanel(viewer) {
  getElement("restore").onclick = () => {
    if (!canStartRun()) return;
    if (viewer.isDetailRegionPartial()) viewer.zoomToActualSize();
    startRun();
  };
  getElement("stop").onclick = () => state.run && stopRun();
  getElement("revert").onclick = revertToResult;
  getElement("download").onclick = () => updateState({ result: { ...state.result, isDownloaded: true } });
  getElement("copy-command").onclick = async () => {
    getElement("command").select();
    await navigator.clipboard.writeText(state.result.command);
    updateState({ status: "Copied the command." });
  };
}

export function renderResultPanel() {
  const { run, result } = state;
  const { pixelKey, fileKey } = describeJob();
  // A disabled button would lose the keyboard focus.
  getElement("restore").ariaDisabled = !canStartRun();
  getElement("stop").ariaDisabled = !run;
  const progress = getElement("progress");
  progress.hidden = !run;
  if (run?.progress) progress.value = run.progress;
  else progress.removeAttribute("value");
  setText("status", formatStatus(fileKey));
  setText("error", state.error || state.previewError);

  const findings = result?.pixelKey === pixelKey ? [] : addBlurWarning(collectPreviewFindings());
  getElement("preview").hidden = !findings.length;
  renderFindings("preview-findings", findings);
  getElement("result").hidden = !result;
  if (result) renderResult(result, result.fileKey === fileKey);
}

/** Returns the first preview's findings, and the warnings and notices of any other. */
function collectPreviewFindings() {
  const [first = [], ...others] = state.previews.map(({ findings }) => findings).filter(({ length }) => length);
  const findings = [...first, ...others.flat().filter((finding) => finding.is_warning || finding.is_notice)];
  return [...new Map(findings.map((finding) => [finding.text, finding])).values()];
}

function formatStatus(fileKey) {
  const { run, opening } = state;
  if (state.isOffline) return "No connection to the server. Retrying; your settings and paint are kept.";
  if (opening) return `Opening ${opening.name}…`;
  if (!run) return state.status;
  if (run.progress === null) return "Waiting for an earlier restoration to finish…";
  const subject = run.fileKey === fileKey ? "the whole image" : "with the earlier settings";
  if (run.progress === 1) return "Writing the files…";
  return `Restoring ${subject}… ${run.progress ? `${Math.round(100 * run.progress)}%` : ""}`.trim();
}

function renderResult({ resource, downloads, findings, command }, isUpToDate) {
  const describeLink = (index) => ({ href: `${resource.url}/downloads/${index}`, download: downloads[index].name });
  const createLabel = ({ label, name }) => [`Download ${label}`, createElement("small", {}, name)];
  getElement("out-of-date").hidden = isUpToDate;
  Object.assign(getElement("download"), describeLink(0));
  renderChildren("download", downloads, () => createLabel(downloads[0]));
  renderChildren("other-downloads", downloads, () =>
    downloads
      .map((item, index) => createElement("a", { className: "download", ...describeLink(index) }, ...createLabel(item)))
      .slice(1),
  );
  getElement("example-download").hidden = !state.image.isExample;
  getElement("result-findings").hidden = !isUpToDate;
  renderFindings("result-findings", addBlurWarning(findings));
  setValue(getElement("command"), command);
}

/** The blur check's warning replaces a job's own, which also offers Auto but is less accurate. */
function addBlurWarning(findings) {
  const [warning] = state.blurCheck?.findings ?? [];
  if (!warning || state.settings.blur !== "none") return findings;
  return [warning, ...findings.filter(({ action }) => action?.settings.blur !== "auto")];
}

function renderFindings(id, findings) {
  renderChildren(id, JSON.stringify(findings), () => findings.map(createFinding));
}

function createFinding({ text, is_warning: isWarning, is_notice: isNotice, action, kernel_url: kernelUrl }) {
  return createElement(
    "li",
    { className: isWarning ? "warning" : isNotice ? "notice" : "" },
    kernelUrl && createElement("img", { src: kernelUrl, alt: "The blur kernel" }),
    createElement("p", {}, text),
    action && createElement("button", { type: "button", onclick: () => changeSettings(action.settings) }, action.label),
  );
}
