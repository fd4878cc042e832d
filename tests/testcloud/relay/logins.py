"""The words in which Pulumi's plugins report a bad login, in place of Terraform's own.

These are the first lines of each plugin's provider/errors/*.txt. The rest is advice.
"""

_REFRESH = "failed to refresh cached credentials"
# The first whose marks are all in Terraform's error counts.
_AWS = [
    (["no EC2 IMDS role found"], "No valid credential sources found."),
    (["security token included in the request is invalid"], "Invalid credentials configured."),
    (
        ["security token included in the request is expired"],
        "The configured AWS credentials have expired.",
    ),
    (["failed to get shared config profile"], 'The AWS profile "default" was not found.'),
    (
        [_REFRESH, "process provider error"],
        "The credential_process configured for the default profile failed.",
    ),
    *(
        (
            [_REFRESH, mark],
            "The AWS login session for the default profile has expired or was not found.",
        )
        for mark in ("login token", "oauth2 token", "login session")
    ),
    ([_REFRESH, "SSO"], "Failed to refresh cached SSO credentials."),
]


def reworded(package, error):
    if package == "gcp":
        return f"failed to load application credentials.\nExpanded error message: {error}"
    known = (text for marks, text in _AWS if all(mark in error for mark in marks))
    return next(known, f"unable to validate AWS credentials.\nDetails: {error}")
