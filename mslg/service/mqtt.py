"""The MQTT client: the broker's URL, protocol negotiation and acknowledged publishing."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from threading import Condition
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage, topic_matches_sub
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from mslg.config import substitute_secrets
from mslg.errors import MslgError

_BROKER_TIMEOUT_S, _MAX_IN_FLIGHT = 10.0, 20
_UNSUPPORTED_VERSION = "Unsupported protocol version"
_CONNACK_REMEDIES = {  # by paho's name of the reason code
    "Bad user name or password": "Check the user name and the password in the site file's mqtt URL.",
    "Not authorized": "Check the user name and the password, and that the broker allows this user to connect.",
    "Client identifier not valid": "Configure the broker to accept client ids that begin with 'mslg'.",
    "Banned": "Remove the broker's ban on this user or address.",
}


class Broker(NamedTuple):
    """An MQTT broker's address and credentials, and the prefix of the site's topics. `str` omits the credentials."""

    host: str
    port: int
    use_tls: bool
    user: str | None
    password: str | None
    base_topic: str

    @property
    def events_topic(self) -> str:
        return f"{self.base_topic}/events"

    @classmethod
    def from_url(cls, url: str) -> "Broker":
        """Parse the site file's `mqtt` URL. Errors never quote it, since it may contain a password."""
        format_error = MslgError(
            "mqtt in the site file must have the form mqtt://USER:${PASSWORD}@HOST:PORT/TOPIC, or mqtts://..."
        )
        try:
            parts = urlsplit(substitute_secrets(url, "mqtt"))
            port = parts.port
        except ValueError:
            raise format_error from None  # the error may quote a password
        topic = unquote(parts.path).strip("/") or "mslg"
        if (
            parts.scheme not in ("mqtt", "mqtts")
            or not parts.hostname
            or parts.query
            or set("+#@") & set(topic)
            or "#" in url
        ):
            raise format_error
        use_tls = parts.scheme == "mqtts"
        user, password = (part and unquote(part) for part in (parts.username, parts.password))
        return cls(parts.hostname, port or (8883 if use_tls else 1883), use_tls, user, password, topic)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.base_topic}"


class Message(NamedTuple):
    topic: str
    payload: str
    is_retained: bool = False


class _HandshakeError(MslgError):
    """The broker refused the protocol version, or sent no valid CONNACK."""


class Connection:
    """One connection to `broker`, which does not reconnect. Raises `MslgError` unless the broker accepts it.

    The broker publishes `last_will` if the connection ends without `close`. MQTT 3.1.1 acknowledges even a message
    that the ACL denies, so there a message is accepted only once it has come back through a subscription.
    """

    def __init__(self, broker: Broker, protocol: MQTTProtocolVersion, last_will: Message | None = None) -> None:
        self._broker = broker
        self._needs_echo = protocol != MQTTProtocolVersion.MQTTv5
        self._echo_topics: set[str] = set()
        self._awaited_echoes: set[tuple[str, str]] = set()  # topic and payload
        self._topic_filters: list[str] = []  # of `subscribe`
        self._received: list[Message] = []
        self._condition = Condition()  # guards the attributes that paho's network thread sets
        self._connack: ReasonCode | None = None
        self._acks: dict[int, ReasonCode] = {}  # PUBACKs and SUBACKs, by message id
        self._disconnect_message = ""
        self._max_in_flight = _MAX_IN_FLIGHT
        self._has_published = False
        # Every broker must accept up to 23 alphanumeric characters. Clients with equal ids disconnect each other.
        client_id = f"mslg{secrets.token_hex(8)}"
        self._client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=protocol, reconnect_on_failure=False)
        self._client.on_connect = lambda client, data, flags, reason, properties: self._on_connect(reason, properties)
        self._client.on_publish = lambda client, data, mid, reason, properties: self._on_ack(mid, reason)
        self._client.on_subscribe = lambda client, data, mid, reasons, properties: self._on_ack(mid, reasons[0])
        self._client.on_disconnect = lambda client, data, flags, reason, properties: self._on_disconnect(
            reason if flags.is_disconnect_packet_from_server else None
        )
        self._client.on_message = lambda client, data, message: self._on_message(message)
        if last_will:
            self._client.will_set(last_will.topic, last_will.payload, qos=1, retain=last_will.is_retained)
        if broker.user:
            self._client.username_pw_set(broker.user, broker.password)
        if broker.use_tls:
            self._client.tls_set()
        try:
            self._client.connect(broker.host, broker.port, keepalive=15)
        except OSError as error:
            raise MslgError(f"{broker}: cannot connect ({error.strerror or error}).") from error
        self._client.loop_start()
        try:
            self._wait_for_connack()
        except MslgError:
            self.close()
            raise

    def _on_connect(self, reason: ReasonCode, properties: Properties | None) -> None:
        with self._condition:
            self._connack = reason
            # paho ignores Receive Maximum, and a broker disconnects a client that exceeds it.
            self._max_in_flight = min(_MAX_IN_FLIGHT, getattr(properties, "ReceiveMaximum", _MAX_IN_FLIGHT))
            self._condition.notify()

    def _on_ack(self, message_id: int, reason: ReasonCode) -> None:
        with self._condition:
            self._acks[message_id] = reason
            self._condition.notify()

    def _on_message(self, message: MQTTMessage) -> None:
        payload = message.payload.decode(errors="replace")
        with self._condition:
            if not message.retain:  # a retained one is from before the subscription
                self._awaited_echoes.discard((message.topic, payload))
                self._condition.notify()
            if any(topic_matches_sub(topic_filter, message.topic) for topic_filter in self._topic_filters):
                self._received.append(Message(message.topic, payload, message.retain))

    def _on_disconnect(self, reason: ReasonCode | None) -> None:
        with self._condition:
            suffix = "" if reason is None else f" ({reason})"
            self._disconnect_message = self._disconnect_message or f"{self._broker} has closed the connection{suffix}."
            self._condition.notify()

    def _wait_for_connack(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._connack is not None or self._disconnect_message, _BROKER_TIMEOUT_S)
        if self._connack is None:
            raise _HandshakeError(
                f"{self._broker} did not accept an MQTT 5 or 3.1.1 handshake. Check the port, and whether it needs "
                "mqtt:// or mqtts://."
            )
        if self._connack.is_failure:
            reason = str(self._connack)
            error_class = _HandshakeError if reason == _UNSUPPORTED_VERSION else MslgError
            remedy = _CONNACK_REMEDIES.get(reason, "Check the broker's log.")
            raise error_class(f"{self._broker} refused the connection ({reason}). {remedy}")

    def require_connected(self) -> None:
        if self._disconnect_message:
            raise MslgError(self._disconnect_message)

    def subscribe(self, topic_filters: Sequence[str]) -> None:
        self._topic_filters += topic_filters
        self._client.subscribe([(topic_filter, 0) for topic_filter in topic_filters])

    def take_received(self) -> list[Message]:
        """Return the messages that have arrived since the previous call."""
        with self._condition:
            received, self._received = self._received, []
        return received

    def publish(self, messages: Sequence[Message]) -> Iterator[int]:
        """Publish `messages` in order at QoS 1, and yield the index of each one that the broker accepts.

        Raises `MslgError` at the first message that is refused or not acknowledged.
        """
        start = 0
        while start < len(messages):
            # The first message is sent alone, so that later ones cannot overtake it if an ACL is being reloaded.
            window = messages[start : start + (self._max_in_flight if self._has_published else 1)]
            if self._needs_echo:
                self._expect_echoes(window)
            ids = [self._client.publish(topic, payload, qos=1, retain=retain).mid for topic, payload, retain in window]
            for index, message_id in enumerate(ids, start):
                self._wait_for_ack(message_id, messages[index].topic)
                self._wait_for_echo(messages[index])
                self._has_published = True
                yield index
            start += len(window)

    def publish_all(self, messages: Sequence[Message]) -> None:
        """Publish `messages`, and return once the broker has accepted them all."""
        list(self.publish(messages))

    def _expect_echoes(self, messages: Sequence[Message]) -> None:
        """Subscribe to the topics of `messages`, and mark each message as awaited."""
        for topic in {message.topic for message in messages} - self._echo_topics:
            self._wait_for_ack(self._client.subscribe(topic, qos=1)[1] or 0, topic)
            self._echo_topics.add(topic)
        with self._condition:
            self._awaited_echoes.update((topic, payload) for topic, payload, _ in messages)

    def _wait_for_echo(self, message: Message) -> None:
        echo = message.topic, message.payload
        with self._condition:
            self._condition.wait_for(
                lambda: echo not in self._awaited_echoes or self._disconnect_message, _BROKER_TIMEOUT_S
            )
            if echo not in self._awaited_echoes:
                return
        self.require_connected()
        raise MslgError(f"{self._broker} did not deliver a message. {self._format_acl_remedy(message.topic)}")

    def _format_acl_remedy(self, topic: str) -> str:
        if self._needs_echo:
            return f"Grant read and write access to {topic} in the broker's ACL: with MQTT 3.1.1, mslg reads it back."
        return f"Grant write access to {topic} in the broker's ACL."

    def _wait_for_ack(self, message_id: int, topic: str) -> None:
        with self._condition:
            self._condition.wait_for(lambda: message_id in self._acks or self._disconnect_message, _BROKER_TIMEOUT_S)
            reason = self._acks.pop(message_id, None)
        if reason is None:
            self.require_connected()
            raise MslgError(f"{self._broker} did not acknowledge a message (the timeout is {_BROKER_TIMEOUT_S:g} s).")
        if reason.is_failure:
            is_denied = self._needs_echo or str(reason) == "Not authorized"  # 3.1.1 can refuse only a subscription
            remedy = self._format_acl_remedy(topic) if is_denied else "Check the broker's log."
            raise MslgError(f"{self._broker} refused a message ({reason}). {remedy}")

    def close(self) -> None:
        self._client.disconnect()
        self._client.loop_stop()


def connect_to_broker(broker: Broker, last_will: Message | None = None) -> Connection:
    """Connect with MQTT 5, which reports a refused publish, or with 3.1.1 if the broker supports only that."""
    with suppress(_HandshakeError):
        return Connection(broker, MQTTProtocolVersion.MQTTv5, last_will)
    # A broker that is restarting also fails the handshake, so MQTT 5 is retried once the broker is known to be up.
    Connection(broker, MQTTProtocolVersion.MQTTv311).close()
    with suppress(_HandshakeError):
        return Connection(broker, MQTTProtocolVersion.MQTTv5, last_will)
    return Connection(broker, MQTTProtocolVersion.MQTTv311, last_will)
