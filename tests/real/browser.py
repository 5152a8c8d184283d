"""Shows pages in Chromium, and asks it where their text lies."""

import html
import json
import os
import re
import subprocess

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"

# Runs in a page of frames. Text counts only where its scrolling box shows it.
FIND_FAULTS = """
onload = () => {
  const faults = [];
  let labels = 0;
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, boxes = [];
    page.querySelectorAll("details").forEach(details => details.open = true);
    if (page.documentElement.scrollWidth > frame.width) faults.push(`${frame.name}: it scrolls sideways`);
    const texts = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT);
    for (let text; text = texts.nextNode();) {
      if (!text.data.trim() || text.parentNode.localName == "title") continue;
      const range = page.createRange();
      range.selectNodeContents(text);
      for (const box of range.getClientRects()) {
        boxes.push({text, box});
        const isOutside = box.left < 0 || box.right > frame.width;
        if (isOutside && !text.parentNode.closest(".scroll")) faults.push(`${frame.name}: "${text.data}" is cut off`);
      }
    }
    labels += boxes.length;
    boxes.sort((a, b) => a.box.top - b.box.top);
    boxes.forEach((a, place) => {
      for (let next = place + 1; next < boxes.length && boxes[next].box.top < a.box.bottom - 1; next++) {
        const b = boxes[next];
        if (a.text != b.text && Math.min(a.box.right, b.box.right) - Math.max(a.box.left, b.box.left) > 1)
          faults.push(`${frame.name}: "${a.text.data}" overlaps "${b.text.data}"`);
      }
    });
  }
  document.body.textContent = JSON.stringify({labels, faults: faults.slice(0, 40)});
};
"""


def dom(chromium, page):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [chromium, *FLAGS.split(), "--disable-sync", *as_root, f"--user-data-dir={page.parent}/profile"]
    return subprocess.run(
        [*command, "--dump-dom", page.as_uri()], capture_output=True, text=True, check=True, timeout=240
    ).stdout


def layout_faults(chromium, pages, widths, folder):
    """The number of pieces of text on the pages, and those that overlap or lie outside the window."""
    frames = [
        f'<iframe name="{page.name} at {width}" width={width} srcdoc="{html.escape(page.read_text())}"></iframe>'
        for page in pages
        for width in widths
    ]
    (folder / "frames.html").write_text(
        f"<!doctype html><meta charset=utf-8><script>{FIND_FAULTS}</script>{''.join(frames)}"
    )
    found = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom(chromium, folder / "frames.html"), re.S)[1]))
    return found["labels"], found["faults"]
