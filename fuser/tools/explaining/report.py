"""What `fuser.explain` returns."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, field

from fuser.frontend.dynamo.aside import Cause
from fuser.fusion.plan import Fused
from fuser.graph.ir import Node
from fuser.pipeline import Compilation
from fuser.runtime.archive import files
from fuser.tools.explaining import findings, page, text


@dataclass(repr=False)
class Report:
    """Print it, save it as a page, or show it in a notebook. Its attributes are not part of the public interface."""

    title: str = ""
    compilations: list[Compilation] = field(default_factory=list)
    backward: list[Compilation] = field(default_factory=list)  # those of them that compute gradients
    breaks: Sequence[Cause] = ()
    recompilations: Sequence[Cause] = ()

    @property
    def groups(self) -> list[tuple[str, Fused]]:
        return [(kernel.name, fused) for each in self.compilations for fused, kernel in each.kernels.items()]

    @property
    def unfused(self) -> list[Node]:
        return [node for each in self.compilations for node in findings.unfused_in(each)]

    def _findings(self) -> findings.Findings:
        return findings.gather(self.compilations, self.breaks, self.recompilations)

    def _page(self) -> str:
        graphs = [(any(each is it for it in self.backward), each) for each in self.compilations]
        return page.render(self.title, self._findings(), graphs)

    def __repr__(self) -> str:
        return text.render(self._findings())

    def _repr_html_(self) -> str:
        """For a notebook. The frame keeps the page's styles apart from the notebook's."""
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self._page())}"></iframe>'

    def save_html(self, path: files.FileName) -> None:
        """One file, which needs no network."""
        with files.replacing(path) as file:
            file.write(self._page().encode(errors="replace"))
