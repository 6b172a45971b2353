"""Tests of MQTT refusals and protocol negotiation."""

import json
import shutil
import signal
import socketserver
from contextlib import closing, contextmanager
from threading import Thread

import pytest

from harness.servers import find_free_port, wait_until
from mslg.errors import MslgError
from mslg.service.mqtt import Broker, Connection, Message, connect_to_broker
from tests.support.serving import read_events, run_mosquitto, run_service, subscribe_to_topic

pytestmark = pytest.mark.slow

needs_mosquitto = pytest.mark.skipif(not shutil.which("mosquitto"), reason="mosquitto is not on PATH")
CONNACK, PUBLISH, PUBACK, SUBSCRIBE, SUBACK = 0x20, 0x30, 0x40, 0x80, 0x90
MQTT_311, MQTT_5 = 4, 5  # protocol levels in a CONNECT packet


def make_connack(*body):
    return bytes([CONNACK, len(body), *body])


@contextmanager
def run_mock_broker(get_connack):
    """Yield a `Broker` and the list of (protocol level, payload) that it receives. Packets must be under 128 bytes.

    `get_connack` maps a protocol level to the response. The connection is closed unless the response accepts it.
    """
    received = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            level = self.rfile.read(self.rfile.read(2)[1])[6]
            self.wfile.write(connack := get_connack(level))
            while connack[3:4] == b"\0" and (header := self.rfile.read(2)):
                packet_type, body = header[0] & 0xF0, self.rfile.read(header[1])
                if packet_type == SUBSCRIBE:
                    self.wfile.write(bytes([SUBACK, 3, *body[:2], 0]))
                elif packet_type == PUBLISH:
                    topic_end = 2 + body[1]
                    payload = body[topic_end + 2 + (level == MQTT_5) :]
                    received.append((level, payload.decode()))
                    self.wfile.write(bytes([PUBACK, 2]) + body[topic_end : topic_end + 2])
                    if level == MQTT_311:
                        self.wfile.write(bytes([PUBLISH, topic_end + len(payload)]) + body[:topic_end] + payload)
                else:
                    break

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield Broker.from_url(f"mqtt://127.0.0.1:{server.server_address[1]}"), received
        finally:
            server.shutdown()


def publish_payloads(broker, payloads):
    with closing(connect_to_broker(broker)) as connection:
        messages = [Message(broker.events_topic, payload) for payload in payloads]
        assert list(connection.publish(messages)) == list(range(len(payloads)))


@needs_mosquitto
@pytest.mark.parametrize(
    ("protocol", "expected_message"),
    [
        (MQTT_5, "(Not authorized). Grant write access to shop/events"),
        (MQTT_311, "did not deliver a message. Grant read and write access to shop/events"),
    ],
)
def test_events_denied_by_acl_are_reported_and_sent_later(
    site, tmp_path, caplog, monkeypatch, protocol, expected_message
):
    if protocol == MQTT_311:
        monkeypatch.setattr("mslg.service.delivery.connect_to_broker", lambda broker: Connection(broker, protocol))
        monkeypatch.setattr("mslg.service.mqtt._BROKER_TIMEOUT_S", 2)
    port, acl_file = find_free_port(), tmp_path / "acl"
    acl_file.write_text("topic read shop/#\n")
    site.write_text(f"mqtt = 'mqtt://127.0.0.1:{port}/shop'")
    with (
        run_mosquitto(port, tmp_path, f"acl_file {acl_file}") as broker,
        subscribe_to_topic(port, "shop/events") as payloads,
        run_service(site) as client,
    ):
        wait_until(lambda: client.get("/healthz").json()["failing"] == ["MQTT"])
        assert client.get("/healthz").json() == {"status": "degraded", "failing": ["MQTT"], "cameras": {}}
        assert payloads == []
        acl_file.write_text("topic readwrite shop/#\n")
        broker.send_signal(signal.SIGHUP)
        wait_until(lambda: payloads and [json.loads(payload) for payload in payloads] == read_events(client))
        wait_until(lambda: client.get("/healthz").json()["status"] == "ok")
    assert caplog.text.count(expected_message) == 1


@needs_mosquitto
@pytest.mark.parametrize("config", ["allow_zero_length_clientid false", "max_inflight_messages 2"])
def test_restrictive_broker_receives_every_payload_in_order(tmp_path, config):
    port, expected = find_free_port(), [str(index) for index in range(30)]
    with run_mosquitto(port, tmp_path, config), subscribe_to_topic(port, "mslg/events") as payloads:
        publish_payloads(Broker.from_url(f"mqtt://127.0.0.1:{port}"), expected)
        wait_until(lambda: len(payloads) >= len(expected))
        assert payloads == expected


@needs_mosquitto
def test_mqtt_3_1_1_confirms_retained_messages_and_their_deletion(tmp_path):
    port = find_free_port()
    with (
        run_mosquitto(port, tmp_path),
        closing(Connection(Broker.from_url(f"mqtt://127.0.0.1:{port}"), MQTT_311)) as connection,
    ):
        connection.subscribe(["a"])
        connection.publish_all([Message(topic, payload, True) for topic in "ab" for payload in ("1", "")])
        assert connection.take_received() == [Message("a", "1"), Message("a", "")]


@pytest.mark.parametrize("refusal", [make_connack(0, 1), make_connack(0, 0x84, 0), make_connack(0, 2), b""])
def test_broker_without_mqtt_5_is_used_with_3_1_1(refusal):
    with run_mock_broker(lambda level: make_connack(0, 0) if level == MQTT_311 else refusal) as (broker, received):
        publish_payloads(broker, ["a", "b", "c"])
    assert received == [(MQTT_311, payload) for payload in "abc"]


def test_transient_handshake_failure_does_not_downgrade_protocol():
    mqtt_5_responses = iter([b"", make_connack(0, 0, 0)])

    def get_connack(level):
        return next(mqtt_5_responses) if level == MQTT_5 else make_connack(0, 0)

    with run_mock_broker(get_connack) as (broker, received):
        publish_payloads(broker, ["a"])
    assert received == [(MQTT_5, "a")]


@pytest.mark.parametrize(
    ("mqtt_5_response", "mqtt_311_response", "cause"),
    [
        (make_connack(0, 0x85, 0), b"", "Client identifier not valid"),
        (make_connack(0, 0x86, 0), b"", "Bad user name or password"),
        (make_connack(0, 0x89, 0), b"", "Server busy"),
        (make_connack(0, 1), make_connack(0, 2), "Client identifier not valid"),
        (make_connack(0, 1), make_connack(0, 3), "Server unavailable"),
        (make_connack(0, 1), make_connack(0, 4), "Bad user name or password"),
        (make_connack(0, 1), make_connack(0, 1), "MQTT 5 or 3.1.1 handshake"),
        (b"", b"", "mqtt:// or mqtts://"),
    ],
)
def test_connection_refusal_names_its_cause(mqtt_5_response, mqtt_311_response, cause):
    with (
        run_mock_broker({MQTT_5: mqtt_5_response, MQTT_311: mqtt_311_response}.get) as (broker, _),
        pytest.raises(MslgError, match=cause) as exception_info,
    ):
        connect_to_broker(broker)
    assert ("password" in str(exception_info.value)) == ("password" in cause)
