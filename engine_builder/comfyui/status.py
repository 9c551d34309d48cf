"""The text that a node shows under its settings. It is set afresh in every run of a workflow."""

import functools
import logging

from server import PromptServer

from engine_builder.core.errors import Error, Remedy, in_one_line

log = logging.getLogger("trt-build")


class Status:
    """What has happened in this run of the workflow, followed by what is happening now."""

    def __init__(self, node: str | None) -> None:
        self._node = node
        self._results: list[str] = []
        self._shown = ""

    def reset(self, if_unused: str) -> None:
        """Forget the last run. The page shows ``if_unused`` if this one ends with nothing more to say."""
        self._results.clear()
        self._send("", if_unused)

    def show_for_now(self, text: str) -> None:
        """Show what is happening, until the next message."""
        text = "\n".join(filter(None, [*self._results, text]))
        if text != self._shown:
            self._send(text)

    def add_result(self, text: str, level: int = logging.INFO, leads: bool = False) -> None:
        """Log something that has happened, and show it for the rest of the run."""
        if text not in self._results:
            log.log(level, "trt-build: %s", text)
            self._results.insert(0 if leads else len(self._results), text)
        self.show_for_now("")

    def _send(self, text: str, if_unused: str = "") -> None:
        """``web/status.js`` knows which workflow the prompt came from."""
        self._shown = text
        if self._node is not None:
            server = PromptServer.instance
            status = {"prompt_id": server.last_prompt_id, "node": self._node, "text": text, "if_unused": if_unused}
            server.send_sync("trt-build.status", status, server.client_id)


def running_node_types() -> set[str]:
    """Return the types of the nodes in the workflow that is running."""
    running, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    return {node["class_type"] for _, _, prompt, *_ in running for node in prompt.values()}


@functools.lru_cache(1024)
def status_of(node: str | None) -> Status:
    """Return the status of the node with this id. It outlives the node's result, which ComfyUI may keep or drop."""
    return Status(node)


def describe_error(error: BaseException) -> str:
    """Word an error for someone who has the nodes and no command line."""
    if not isinstance(error, Error):
        return str(error).strip().rstrip(".")
    return in_one_line(error.problem) + describe_remedy(error.remedy)


def describe_remedy(remedy: Remedy) -> str:
    """Return a further sentence, or nothing if the remedy is one that only the command has."""
    if remedy.precision:
        return f". Set precision to {remedy.precision}"
    return f". With ComfyUI's Python, run: {remedy.install}" if remedy.install else ""


def runtime_name(runtime: str) -> str:
    return "TensorRT" if runtime == "tensorrt" else "ONNX Runtime (the CPU's stand-in for TensorRT)"


def describe_gain(plan_ms: float, torch_ms: float) -> str:
    """Return a clause that gives the measured gain, or nothing if there are no times."""
    return f", {torch_ms / plan_ms:.2f}x as fast as torch" if plan_ms else ""
