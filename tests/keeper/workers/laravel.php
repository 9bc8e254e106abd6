<?php

// phpcs:disable PSR1.Files.SideEffects

declare(strict_types=1);

// A Laravel application with a database queue. `dispatch` adds a job; other arguments are artisan's.

namespace App;

use Illuminate\Config\Repository;
use Illuminate\Contracts;
use Illuminate\Foundation;
use Illuminate\Support\Facades\DB;
use Symfony\Component\Console;

require 'Illuminate/autoload.php';

final class RecordJob implements Contracts\Queue\ShouldQueue
{
    public function handle(): void
    {
        DB::table('result')->insert(['time_zone' => DB::raw("current_setting('TimeZone')")]);
    }
}

$app = new Foundation\Application(getenv('APP_DIRECTORY'));
$app->singleton(Contracts\Debug\ExceptionHandler::class, Foundation\Exceptions\Handler::class);
$app->singleton(Contracts\Console\Kernel::class, Foundation\Console\Kernel::class);
$app->afterBootstrapping(Foundation\Bootstrap\LoadConfiguration::class, function ($app): void {
    $app->make(Repository::class)->set([
        'app.providers' => [
            \Illuminate\Bus\BusServiceProvider::class,
            \Illuminate\Cache\CacheServiceProvider::class,
            \Illuminate\Database\DatabaseServiceProvider::class,
            \Illuminate\Filesystem\FilesystemServiceProvider::class,
            \Illuminate\Pipeline\PipelineServiceProvider::class,
            \Illuminate\Queue\QueueServiceProvider::class,
            Foundation\Providers\ConsoleSupportServiceProvider::class,
        ],
        'cache' => ['default' => 'array', 'stores' => ['array' => ['driver' => 'array']]],
        'logging' => ['default' => 'stderr', 'channels' => ['stderr' => ['driver' => 'errorlog']]],
        'database' => ['default' => 'pgsql', 'connections' => [
            'pgsql' => ['driver' => 'pgsql', 'url' => getenv('DATABASE_URL'), 'timezone' => 'Asia/Tokyo'],
        ]],
        'queue' => ['default' => 'database', 'connections' => [
            'database' => ['driver' => 'database', 'table' => 'jobs', 'queue' => 'default'],
        ]],
    ]);
});
// The test pauses the worker between two polls, to restart the server.
$app['events']->listen(\Illuminate\Queue\Events\Looping::class, function (): void {
    while (file_exists(getenv('APP_DIRECTORY') . '/pause')) {
        touch(getenv('APP_DIRECTORY') . '/paused-' . getmypid());
        usleep(10_000);
    }
});
$kernel = $app->make(Contracts\Console\Kernel::class);
if ($argv[1] === 'dispatch') {
    $kernel->bootstrap();
    dispatch(new RecordJob());
} else {
    exit($kernel->handle(new Console\Input\ArgvInput(), new Console\Output\ConsoleOutput()));
}
