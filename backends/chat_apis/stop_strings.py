"""Ends the output at a stop string, and holds back text that might be the start of one."""


class StopStrings:
    def __init__(self, strings: list[str]) -> None:
        self._strings = strings
        self.held = ""
        """The end of the text, for as long as it could be the start of a stop string."""
        self.reached: str | None = None

    def release(self, text: str) -> str:
        """Takes more text, and gives what is safe to send."""
        text, self.held = self.held + text, ""
        if found := [(text.find(s) + len(s), -len(s), s) for s in self._strings if s in text]:
            end, _, self.reached = min(found)  # the one that ended first
            return text[: end - len(self.reached)]
        for start in range(len(text) if self._strings else 0):
            if any(string.startswith(text[start:]) for string in self._strings):
                self.held = text[start:]
                return text[:start]
        return text
