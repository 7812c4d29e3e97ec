"""The routes for operators: status, metrics, control and the dashboard."""
