"""What operators see and control: status, metrics, admin routes and the dashboard."""
