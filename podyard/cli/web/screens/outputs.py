"""The files that a job has made: to download, and to look at if they are images."""

from podyard.cli.describe import OUTPUTS_HINT
from podyard.cli.web import parts
from podyard.cli.web.downloads import image_type
from podyard.cli.web.nodes import Child, Node, h
from podyard.cli.web.screen import Screen
from podyard.client.job_files import JobFile, JobFiles
from podyard_proto.job_verbs import JobStatus

_ROWS = 200
_IMAGES = 24
_IMAGE_BYTES = 20_000_000


class Outputs:
    """A job's list of files, which is read again only when its status shows a change."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._files: JobFiles | None = None
        self._read_for: object = None

    async def read(self, job: JobStatus) -> None:
        if job.outputs_dir and self._read_for != (version := (job.outputs, job.state)):
            self._files = await self._screen.client.files(job.job_id)
            self._read_for = None if self._files.missing else version

    def view(self, job: JobStatus) -> Child:
        files, screen = self._files, self._screen
        if job.outputs_dir and not files:
            return parts.card("Outputs", h("p.aside", "Listing the files…"))
        if not (files and (files.files or files.missing or files.left_out)):
            return h("section.card", parts.empty("No outputs", OUTPUTS_HINT))
        text = screen.query.get("path", "")
        found = [file for file in files.files.values() if text.lower() in file.path.lower()]
        images = [f for f in found if image_type(f.path) and f.size <= _IMAGE_BYTES][:_IMAGES]
        search = parts.search_box("Search paths", text, lambda t: screen.go(path=t, replace=True))
        hint = h(
            ".tools", h("span.quiet", "All at once:"), h("code", f"podyard fetch {job.job_id}")
        )
        notes = [*files.missing, *(f"Left out on {line}" for line in files.left_out)][:20]
        if found[_ROWS:]:
            notes.append(f"{len(found) - _ROWS:,} more files; search to find one.")
        return h(
            "section.card",
            h("header", search, hint),
            bool(images) and h(".gallery", (self._image(job, file) for file in images)),
            parts.table(("File", ">Size"), (self._row(job, file) for file in found[:_ROWS]))
            if found
            else parts.empty("No file matches"),
            (h("p.aside", note) for note in notes),
            key="outputs",
        )

    def _url(self, job: JobStatus, file: JobFile) -> str:
        path = f"/jobs/{job.job_id}/output"
        return self._screen.site.url(path, path=file.path, version=file.sha256[:8])

    def _image(self, job: JobStatus, file: JobFile) -> Node:
        image = h("img", src=self._url(job, file), alt=file.path, loading="lazy")
        return h("figure", image, h("figcaption.cut.mono", file.path), key=file.path)

    def _row(self, job: JobStatus, file: JobFile) -> Node:
        link = h("a.name.mono", file.path, href=self._url(job, file), download="")
        return h(
            "tr.item", h("td", link), h("td.number", parts.file_size(file.size)), key=file.path
        )
