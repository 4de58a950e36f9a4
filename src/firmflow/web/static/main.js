/** Connect the controls to the state, and render every state change. */

import { connection, deleteTab, sleep } from "./api.js";
import { Brush } from "./brush.js";
import { recoverUploads } from "./jobs.js";
import { connectOpening } from "./opening.js";
import { connectPreviews } from "./previews.js";
import { connectResultPanel, renderResultPanel } from "./result-panel.js";
import { connectSettingsPanel, renderSettingsPanel } from "./settings-panel.js";
import { addStateListener, state, updateState } from "./state.js";
import { Viewer } from "./viewer.js";
import { connectWorkspace, renderWorkspace } from "./workspace.js";

const RELOAD_DELAY_MS = 1000;
let isReloading = false;

async function reloadLayers() {
  if (isReloading) return;
  isReloading = true;
  await sleep(RELOAD_DELAY_MS);
  await recoverUploads();
  isReloading = false;
  viewer.reloadLayers();
}

const viewer = new Viewer(reloadLayers);
const brush = new Brush(viewer);

function renderPage() {
  renderWorkspace(viewer);
  renderSettingsPanel();
  renderResultPanel();
  viewer.render();
  brush.render();
}

addStateListener(renderPage);
connectOpening();
connectSettingsPanel();
connectResultPanel(viewer);
connectWorkspace(viewer, brush);
connectPreviews(viewer);
connection.addEventListener("offline", () => updateState({ isOffline: true }));
connection.addEventListener("online", () => state.isOffline && updateState({ isOffline: false }));
addEventListener("pagehide", deleteTab);
renderPage();
document.body.inert = false;
