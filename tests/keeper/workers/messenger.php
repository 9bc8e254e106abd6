<?php

declare(strict_types=1);

// A Symfony Messenger worker on the Doctrine transport. `dispatch` adds a message.

use Doctrine\DBAL\DriverManager;
use Symfony\Component\Messenger;
use Symfony\Component\Messenger\Bridge\Doctrine\Transport;

require 'Doctrine/DBAL/autoload.php';
require 'Symfony/Component/EventDispatcher/autoload.php';
require 'Symfony/Component/Messenger/autoload.php';
require 'Symfony/Component/Messenger/Bridge/Doctrine/autoload.php';

$db = DriverManager::getConnection(['url' => getenv('DATABASE_URL')]);
$db->executeStatement("set time zone 'Asia/Tokyo'");
$connectionClass = getenv('USE_NOTIFY') ? Transport\PostgreSqlConnection::class : Transport\Connection::class;
$transport = new Transport\DoctrineTransport(
    new $connectionClass(['auto_setup' => false], $db),
    new Messenger\Transport\Serialization\PhpSerializer(),
);
if ($argv[1] === 'dispatch') {
    $transport->send(new Messenger\Envelope(new stdClass()));
    exit;
}
$handlers = new Messenger\Handler\HandlersLocator([stdClass::class => [function () use ($db): void {
    $db->executeStatement("insert into result values (current_setting('TimeZone'))");
    // What the doctrine_close_connection middleware does.
    $db->close();
    $db->executeStatement("set time zone 'Asia/Tokyo'");
}]]);
$bus = new Messenger\MessageBus([new Messenger\Middleware\HandleMessageMiddleware($handlers)]);
$events = new Symfony\Component\EventDispatcher\EventDispatcher();
$events->addListener(Messenger\Event\WorkerMessageFailedEvent::class, fn($event) => print($event->getThrowable()));
// The test pauses the worker between two polls, to restart the server.
$events->addListener(Messenger\Event\WorkerRunningEvent::class, function (): void {
    while (file_exists(getenv('APP_DIRECTORY') . '/pause')) {
        touch(getenv('APP_DIRECTORY') . '/paused-' . getmypid());
        usleep(10_000);
    }
});
(new Messenger\Worker(['default' => $transport], $bus, $events))->run(['sleep' => 100_000]);
