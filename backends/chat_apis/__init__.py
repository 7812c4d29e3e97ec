"""What the bundled engine and a resumed stream both need of the chat APIs. It needs no torch."""
