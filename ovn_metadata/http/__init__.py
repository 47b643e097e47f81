"""An HTTP/1.1 server for WSGI applications, and the headers that our parts exchange."""
