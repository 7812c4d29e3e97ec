"""Records a request's timeline, and makes spans and metrics from it once the request has ended."""
