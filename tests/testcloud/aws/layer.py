"""Step in between moto's parsing of a request and its answer."""

import json
import time
import traceback

from moto.core.exceptions import ServiceException
from moto.core.responses import ActionResult, BaseResponse
from moto.core.utils import camelcase_to_underscores
from moto.s3.exceptions import S3ClientError
from moto.s3.responses import S3Response

# Clients decide by the status whether to retry. Every other error is a 400.
STATUS_BY_CODE = {
    "AuthFailure": 401,
    "AccessDenied": 403,
    "UnauthorizedOperation": 403,
    "InsufficientInstanceCapacity": 500,
    "InternalError": 500,
    "RequestLimitExceeded": 503,
    "ServiceUnavailable": 503,
    "Unavailable": 503,
}


class Refused(ServiceException):
    """Refused(code, message) becomes the API's error response."""


class Call:
    """One request. For EC2, changes to `params` are seen by moto."""

    def __init__(self, responder, arrived):
        self._responder, self.arrived = responder, arrived
        self.service = responder.service_name.replace("-", "_")
        self.region, self.url, self.headers = responder.region, responder.uri, responder.headers
        self.action = responder._get_action()
        self.method_name = camelcase_to_underscores(self.action)
        if responder.automated_parameter_parsing:
            self.params = responder.params
        else:  # SSM and EFS, which speak JSON
            self.params = responder.uri_match | json.loads(responder.body or "{}")

    @property
    def ec2(self):
        return self._responder.ec2_backend

    def ask_moto(self):
        if not hasattr(self._responder, self.method_name):
            raise NotImplementedError(self.action)
        return getattr(self._responder, self.method_name)()


def install(answer, admit, deliver, lock, arrive):
    """Route requests through arrive(action, headers), admit(service, region, action, params),
    answer(call), and then deliver(action, body)."""
    moto_call_action = BaseResponse.call_action
    moto_put_bucket, moto_put_object = S3Response._bucket_response_put, S3Response.put_object
    carried_out, answered = {}, set()

    def call_action(responder):
        if not responder._get_action():
            return moto_call_action(responder)
        status, headers, body = carry_out_once(responder)
        return status, dict(headers), deliver(responder._get_action(), body)

    def carry_out_once(responder):
        """On a busy machine the provider's SDK sometimes drops a good reply and asks again.

        A second VPC or "already exists" would then fail whichever test was running.
        """
        action, invocation = responder._get_action(), responder.headers.get("amz-sdk-invocation-id")
        if invocation in answered:
            # The provider tries only twice. A reply that outruns its sender may be dropped again.
            time.sleep(1)
        if invocation in carried_out:
            print(f"repeating the reply to {action}", flush=True)
            return carried_out[invocation]
        reply = carry_out(responder)
        if invocation and reply[0] < 300:
            answered.add(invocation)
            if not action.startswith(("Describe", "Get", "List")):
                carried_out[invocation] = reply
        return reply

    def carry_out(responder):
        arrived = arrive(responder._get_action(), responder.headers)
        with lock:
            call = Call(responder, arrived)
            try:
                admit(call.service, call.region, call.action, call.params)
                return _render(responder, answer(call))
            except ServiceException as error:
                return _render(responder, ActionResult(error), STATUS_BY_CODE.get(error.code))
            except Exception as error:
                if hasattr(error, "get_headers"):  # an older kind of moto error, already rendered
                    return error.code, dict(error.get_headers()), error.description
                # As a 500 this would be retried, and the cause would never be shown.
                traceback.print_exc()
                return _render(responder, ActionResult(Refused("TestCloudError", repr(error))))

    def admit_s3(responder, bucket_name=None, key_name=None):
        params = {"Bucket": bucket_name, "Key": key_name}
        with lock:
            try:
                admit("s3", responder.region, responder.data["Action"], params)
            except Refused as error:
                raise S3ClientError(error.code, error.message) from error

    def put_bucket(responder, *arguments):
        reply = moto_put_bucket(responder, *arguments)
        deliver(responder.data["Action"], "")  # it can be held, but not garbled
        return reply

    def put_object(responder):
        """moto looks for the key and then writes it, so two conditional writes could both win."""
        with lock:
            return moto_put_object(responder)

    BaseResponse.call_action = call_action
    S3Response.put_object = put_object
    S3Response._bucket_response_put = put_bucket
    # S3 has its own dispatch, in which only the permission check knows the action.
    S3Response._authenticate_and_authorize_s3_action = admit_s3


def _render(responder, result, status=None):
    if isinstance(result, dict):
        result = ActionResult(result)
    if isinstance(result, ActionResult):
        result = responder.serialized(result)
    if isinstance(result, str):
        result = result, {}
    moto_status, headers, body = responder._transform_response(responder.response_headers, result)
    headers["status"] = status or moto_status
    return status or moto_status, *responder._enrich_response(headers, body)
