"""What the stand-ins for the Hugging Face Hub share."""

from http.server import BaseHTTPRequestHandler


class HubHandler(BaseHTTPRequestHandler):
    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass
