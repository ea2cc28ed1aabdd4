"""A provider of OpenID Connect in this process: Django OAuth Toolkit, with Django's users and groups."""

import threading
from pathlib import Path
from typing import Any

import django
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from django.conf import settings

PASSWORD = "only for this test"
KEY = rsa.generate_private_key(65537, 2048).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)
FORM = '<form method="post">{{ form }}<input type="hidden" name="next" value="{{ next }}">{% csrf_token %}<button>Go</button></form>'
settings.configure(
    SECRET_KEY=PASSWORD,
    ALLOWED_HOSTS=["localhost"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=[
        *(f"django.contrib.{it}" for it in ("auth", "contenttypes", "sessions")),
        "oauth2_provider",
    ],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": Path("provider.db").absolute(),
            "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30},
        }
    },
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "OPTIONS": {
                "loaders": [
                    ("django.template.loaders.locmem.Loader", {"registration/login.html": FORM})
                ]
            },
        }
    ],
    OAUTH2_PROVIDER={
        "OIDC_ENABLED": True,
        "OIDC_RSA_PRIVATE_KEY": KEY.decode(),
        "OAUTH2_VALIDATOR_CLASS": f"{__name__}.Validator",
        "SCOPES": dict.fromkeys(["openid", "profile", "email", "groups"], ""),
    },
)
django.setup()

from django.contrib.auth.models import Group, User
from django.contrib.auth.views import LoginView
from django.core.management import call_command
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import include, path
from oauth2_provider.models import Application, RefreshToken
from oauth2_provider.oauth2_validators import OAuth2Validator

urlpatterns = [
    path("o/", include("oauth2_provider.urls")),
    path("accounts/login/", LoginView.as_view()),
    path("favicon.ico", lambda _: HttpResponse()),
]


class Validator(OAuth2Validator):
    oidc_claim_scope = OAuth2Validator.oidc_claim_scope | {"groups": "groups"}

    def get_additional_claims(self, request: Any) -> dict[str, Any]:  # noqa: ANN401
        groups = [it.name for it in request.user.groups.all()]
        return {"preferred_username": request.user.username, "groups": groups}


def start(redirect_url: str, secret: str) -> str:
    """Returns its address."""
    call_command("migrate", verbosity=0)
    Application.objects.create(
        client_id="allot",
        client_secret=secret,
        client_type="confidential",
        authorization_grant_type="authorization-code",
        redirect_uris=redirect_url,
        algorithm="RS256",
        skip_authorization=True,
    )
    server = ThreadedWSGIServer(("127.0.0.1", 0), WSGIRequestHandler)
    server.set_app(get_wsgi_application())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://localhost:{server.server_port}"


def set_groups(name: str, *groups: str) -> None:
    user = User.objects.filter(username=name).first() or User.objects.create_user(
        name, password=PASSWORD
    )
    user.groups.set([Group.objects.get_or_create(name=it)[0] for it in groups])


def revoke(name: str) -> None:
    for token in RefreshToken.objects.filter(user__username=name, revoked=None):
        token.revoke()
