// Show on each of our nodes what it did in the last run of its own workflow.
// ComfyUI's own text for a node goes to whichever tab is open, and is lost on an undo.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const WIDGET = "trt-build.status";
const [LEAST_HEIGHT, MOST_HEIGHT, MARGINS] = [60, 320, 24];
const REMEMBERED_RUNS = 200;
const runs = new Map(); // Each run that has started, by its prompt's id, from the oldest on.
const promptsOf = new WeakMap(); // The ids of the prompts that were queued from each tab.

const openWorkflow = () => app.extensionManager.workflow.activeWorkflow;

// A node inside a subgraph is known to the server by the ids that lead to it, as in "5:3".
function* ourNodes(graph, prefix = "") {
  for (const node of graph.nodes) {
    if (node.subgraph) yield* ourNodes(node.subgraph, `${prefix}${node.id}:`);
    else if (node.showTrtBuildStatus) yield [node, `${prefix}${node.id}`];
  }
}

function show() {
  const prompts = promptsOf.get(openWorkflow());
  const run = runs.get([...runs.keys()].findLast((id) => prompts?.has(id)));
  const texts = new Map(); // Several uses of one subgraph share its nodes.
  for (const [node, id] of ourNodes(app.rootGraph ?? app.graph)) {
    const status = run?.statuses.get(id);
    const text = run?.ending && status?.if_unused ? (run.ending === "success" ? status.if_unused : "") : status?.text;
    texts.set(node, new Set(texts.get(node)).add(text));
  }
  for (const [node, each] of texts) node.showTrtBuildStatus([...each].filter(Boolean).join("\n"));
}

function addStatus(node) {
  const box = document.createElement("div");
  const text = box.appendChild(document.createElement("div"));
  box.className = "trt-build-status";
  box.style.cssText = "overflow-y: auto; font: 12px/1.4 sans-serif; color: var(--input-text)";
  text.style.cssText = "white-space: pre-wrap; overflow-wrap: break-word";
  let height = LEAST_HEIGHT;
  node.addDOMWidget(WIDGET, WIDGET, box, { serialize: false, getMinHeight: () => height }).serialize = false;
  node.setSize([Math.max(340, node.size[0]), node.computeSize()[1]]);
  node.showTrtBuildStatus = (status) => (text.textContent = status);
  new ResizeObserver(() => {
    height = Math.min(MOST_HEIGHT, Math.max(LEAST_HEIGHT, text.offsetHeight + MARGINS));
    if (node.computeSize()[1] > node.size[1]) node.setSize([node.size[0], node.computeSize()[1]]);
    node.setDirtyCanvas(true, true);
  }).observe(text);
}

function follow(type, change) {
  api.addEventListener(type, ({ detail }) => {
    if (!runs.has(detail.prompt_id)) runs.set(detail.prompt_id, { statuses: new Map() });
    if (runs.size > REMEMBERED_RUNS) runs.delete(runs.keys().next().value);
    change(runs.get(detail.prompt_id), detail);
    show();
  });
}

app.registerExtension({
  name: WIDGET,
  setup() {
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = async function (...args) {
      const workflow = openWorkflow();
      const answer = await queuePrompt.apply(this, args);
      if (workflow) promptsOf.set(workflow, (promptsOf.get(workflow) ?? new Set()).add(answer.prompt_id));
      show();
      return answer;
    };
    follow("execution_start", () => {});
    follow(WIDGET, (run, status) => run.statuses.set(status.node, status));
    for (const ending of ["success", "error", "interrupted"]) {
      follow(`execution_${ending}`, (run) => (run.ending = ending));
    }
    // The open workflow changes only after its graph has been set up.
    const loadGraphData = app.loadGraphData;
    app.loadGraphData = async function (...args) {
      const result = await loadGraphData.apply(this, args);
      show();
      return result;
    };
  },
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("TrtBuild")) addStatus(node);
  },
});
