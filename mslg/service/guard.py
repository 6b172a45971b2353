"""Access control. All but /healthz and signing in requires the token, and cross-origin requests are rejected."""

import hashlib
import hmac
import re
from urllib.parse import parse_qs, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mslg.runtime.results.rendering import render_template
from mslg.service.errors import is_navigation

MAX_UPLOAD_BYTES = 20 << 20
_MAX_BODY_BYTES = 1 << 20
_MAX_SIGN_IN_BYTES = 1 << 14
_VIEW_URL = re.compile(r"\./[a-z]*(\?[!-~]*)?")  # relative, since a proxy may serve the page under a prefix
_LOOPBACK_ADDRESSES = "127.0.0.1", "::1"
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_HEADERS = {
    "Cache-Control": "no-store",  # cached images of people would persist after `forget`
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AuthMiddleware:
    """ASGI middleware that checks the token, the origin and the body size, and adds security headers."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        self._cookie_value = hmac.new(token.encode(), b"browser", hashlib.sha256).hexdigest()
        # Browsers send a host's cookies to all of its ports, so two services on one host need distinct cookie names.
        self._cookie_name = f"mslg-{hashlib.sha256(self._cookie_value.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        is_sign_in = (request.method, scope["path"]) == ("POST", "/sign-in")
        response = await self._sign_in(request) if is_sign_in else self._intercept_request(request)
        await (response or self._app)(scope, receive, send_with_headers)

    async def _sign_in(self, request: Request) -> Response:
        """Handle the sign-in form. Its origin is not checked, since whoever sends the token has it anyway."""
        has_valid_size = 0 < int(request.headers.get("content-length", 0)) <= _MAX_SIGN_IN_BYTES
        is_readable = has_valid_size and "transfer-encoding" not in request.headers
        fields = parse_qs((await request.body()).decode(errors="replace")) if is_readable else {}
        [token, *_], [next_url, *_] = fields.get("token", [""]), fields.get("next", [""])
        next_url = next_url if _VIEW_URL.fullmatch(next_url) else "./"
        if _matches_secret(token.strip(), self._token):
            return self._redirect_with_cookie(request, next_url)
        return _render_sign_in_form(next_url, is_rejected=True)

    def _redirect_with_cookie(self, request: Request, url: str) -> Response:
        response = RedirectResponse(url, 303)
        response.set_cookie(self._cookie_name, self._cookie_value, httponly=True, secure=request.url.scheme == "https")
        return response

    def _intercept_request(self, request: Request) -> Response | None:
        """Return a rejection or the reply to a sign-in link or a sign-out, or None to pass the request on."""
        path, headers = request.scope["path"], request.headers
        scheme, _, token = headers.get("authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer" and _matches_secret(token.strip(), self._token)
        is_signed_in = has_token or _matches_secret(request.cookies.get(self._cookie_name, ""), self._cookie_value)
        if path == "/healthz" and request.method in ("GET", "HEAD"):
            request.state.may_see_cameras = is_signed_in or _is_local(request)
            return None
        if path == "/" and _matches_secret(request.query_params.get("token", ""), self._token):
            return self._redirect_with_cookie(request, "./")  # removes the token from the address bar
        if not is_signed_in:
            if is_navigation(request) and path.count("/") == 1:
                has_wrong_token = "token" in request.query_params
                return _render_sign_in_form(
                    "./" if has_wrong_token else f".{path}?{request.url.query}", has_wrong_token
                )
            detail = "Send the token as `Authorization: Bearer TOKEN`, or open /?token=TOKEN."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        # Browsers send Origin with every request that can modify state or read a cross-origin response.
        if not (_is_same_origin(request) if "origin" in headers else has_token or request.method in ("GET", "HEAD")):
            return JSONResponse({"detail": "Requests from other web pages are refused."}, 403)
        if (request.method, path) == ("POST", "/sign-out"):
            response = Response(status_code=204)
            response.delete_cookie(self._cookie_name)
            return response
        if "transfer-encoding" in headers:
            return JSONResponse({"detail": "Transfer-Encoding is not supported. Send a Content-Length header."}, 411)
        if int(headers.get("content-length", 0)) > (
            max_bytes := MAX_UPLOAD_BYTES if path.endswith(("/search", "/enrolled")) else _MAX_BODY_BYTES
        ):
            return JSONResponse({"detail": f"The upload exceeds the limit of {max_bytes >> 20} MB."}, 413)
        return None


def _render_sign_in_form(next_url: str, is_rejected: bool) -> Response:
    document = render_template("served/sign_in.html", next_url=next_url.removesuffix("?"), is_rejected=is_rejected)
    return HTMLResponse(document, 401, {"WWW-Authenticate": "Bearer"})


def _is_local(request: Request) -> bool:
    """Return whether the request comes from this machine. One that a local proxy forwards has another Host."""
    return bool(
        request.client
        and request.client.host in _LOOPBACK_ADDRESSES
        and _LOOPBACK_HOST.fullmatch(request.headers.get("host", ""))
    )


def _is_same_origin(request: Request) -> bool:
    """Return whether a request with an Origin header comes from the service's own page."""
    headers = request.headers
    if fetch_site := headers.get("sec-fetch-site"):  # browsers send it only over HTTPS and to localhost
        return fetch_site == "same-origin"
    try:
        origin, host = urlsplit(headers["origin"]), urlsplit(f"//{headers.get('host', '')}")
        if host.port:
            return origin.netloc == host.netloc
    except ValueError:
        return False
    # A proxy may have removed the port from Host, as nginx's $host does, so the ports cannot be compared. The service
    # refuses every CORS preflight, so a request that would need one cannot come from a page on another port.
    return bool(host.hostname) and origin.hostname == host.hostname and _needs_cors_preflight(request)


def _needs_cors_preflight(request: Request) -> bool:
    """Return whether a browser would send a CORS preflight before this request, if it were cross-origin."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    return (
        request.method not in ("GET", "HEAD", "POST")
        or request.headers.get("authorization", "").lower().startswith("bearer ")
        or media_type in ("application/json", "application/octet-stream")
        or media_type.startswith("image/")
    )


def _matches_secret(candidate: str, secret: str) -> bool:
    return hmac.compare_digest(candidate.encode(errors="replace"), secret.encode(errors="replace"))
